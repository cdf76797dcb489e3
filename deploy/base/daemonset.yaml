apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: localhost-nodeport-proxy
spec:
  # The old pod keeps the ports until the new one is ready to take them.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    spec:
      serviceAccountName: localhost-nodeport-proxy
      # The API server is reached at its cluster IP, which kube-proxy serves to
      # the host as well. No name is looked up, so cluster DNS is not needed.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # Any node may have to pull through loopback, even to become ready.
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      # On Fargate's nodes and virtual kubelets a pod would never start, and would stall each rollout.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
              - {key: type, operator: NotIn, values: [virtual-kubelet]}
      # This must outlast --drain-timeout.
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
      # No port is declared: the scheduler would keep a second pod off the node.
      - name: proxy
        image: localhost/localhost-nodeport-proxy:latest
        # A pull would trust whatever listens on the node's localhost:80 or 443.
        imagePullPolicy: Never
        args:
        - --hostname-override=$(NODE_NAME)
        - --probe-socket=/run/probe/socket
        - --drain-timeout=60s
        - --handover-secret=kube-system/localhost-nodeport-proxy
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        # The probe waits for the first sync, and then the pod is Ready. It gives up
        # after 45 s to report the cause, but a restart would not help. Nothing
        # probes a running pod: on a loaded node that could time out and cut every stream.
        startupProbe:
          exec:
            # On a TCP port of the host, the old pod would answer for the new one.
            command: [/localhost-nodeport-proxy, --probe=started, --probe-socket=/run/probe/socket]
          periodSeconds: 2
          timeoutSeconds: 90
          failureThreshold: 2147483647
        # A CPU limit would throttle every connection.
        resources:
          requests:
            cpu: 100m
            memory: 64Mi
          limits:
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: probe
          mountPath: /run/probe
      volumes:
      - name: probe
        emptyDir: {}

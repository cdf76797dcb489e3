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
        imagePullPolicy: IfNotPresent
        args:
        - --hostname-override=$(NODE_NAME)
        - --probe-socket=/run/probe/socket
        - --drain-timeout=60s
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        # On a TCP port of the host, the old pod would answer for the new one.
        readinessProbe:
          exec:
            command: [/localhost-nodeport-proxy, --probe=ready, --probe-socket=/run/probe/socket]
          periodSeconds: 10
          timeoutSeconds: 8
        livenessProbe:
          exec:
            command: [/localhost-nodeport-proxy, --probe=live, --probe-socket=/run/probe/socket]
          initialDelaySeconds: 10
          periodSeconds: 30
          timeoutSeconds: 8
        # A CPU limit would throttle every connection.
        resources:
          requests:
            cpu: 25m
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

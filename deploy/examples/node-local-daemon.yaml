apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: statsd
spec:
  selector:
    matchLabels:
      app: statsd
  template:
    metadata:
      labels:
        app: statsd
    spec:
      containers:
      - name: statsd
        image: statsd/statsd:v0.10.2
        ports:
        - name: statsd
          protocol: UDP
          containerPort: 8125
---
apiVersion: v1
kind: Service
metadata:
  name: statsd
spec:
  type: NodePort
  selector:
    app: statsd
  # With both, a client on a node reaches that node's pod or none.
  externalTrafficPolicy: Local
  internalTrafficPolicy: Local
  ports:
  - name: statsd
    protocol: UDP
    port: 8125
    targetPort: statsd
    nodePort: 30125

# The add-on, allowed to bind ports below 1024. Add your --publish arguments in
# an overlay of this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../base
patches:
- target:
    kind: DaemonSet
  patch: |-
    - op: add
      path: /spec/template/spec/containers/0/securityContext/capabilities/add
      value: [NET_BIND_SERVICE]

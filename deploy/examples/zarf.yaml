# A Zarf package that carries the add-on. Deploy it before "zarf init". It has no image,
# chart or manifest, so it needs nothing of Zarf in the cluster. docs/registries.md has the steps.
kind: ZarfPackageConfig
metadata:
  name: localhost-nodeport-proxy
components:
- name: add-on
  required: true
  files:
  # The plugin must be the one for the machine that deploys.
  - source: kubectl-localhost_nodeport
    target: add-on/kubectl-localhost_nodeport
    executable: true
  - source: add-on.tar
    target: add-on/add-on.tar
  actions:
    onDeploy:
      after:
      - cmd: ./add-on/kubectl-localhost_nodeport install --archive add-on/add-on.tar

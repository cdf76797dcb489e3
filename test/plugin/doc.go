// Package plugin tests the kubectl plugin's program against a real API server, controller
// manager and scheduler. The kubelets are stand-ins that run nothing: test/node has a real one.
package plugin

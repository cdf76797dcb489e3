package selfcheck

import (
	"fmt"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const reasonIntercepted = "LocalhostNodePortIntercepted"

// report tells of a port whose fault is new.
func (c *Checker) report(port localhostproxy.Port, r *record) {
	reported := 0
	for _, other := range c.failing {
		if other.reported {
			reported++
		}
	}
	cause, fix := r.fault.Cause, r.fault.Fix
	if reported < localhostproxy.MaxPortEvents {
		r.reported = true
		service := port.Service.NamespacedName
		c.logger.Error(nil, "Clients of a localhost port do not arrive", "socket", port.Socket, "service", service, "cause", cause, "fix", fix)
		note := fmt.Sprintf("Clients of %s on node %s do not arrive. %s %s", port.Socket, c.config.NodeName, cause, fix)
		c.events.OnPort(service, port.UID, port.Socket, v1.EventTypeWarning, reasonIntercepted, note)
	} else if !c.overflowed {
		c.overflowed = true
		c.logger.Error(nil, "Clients of many more localhost ports do not arrive; the command status lists them", "cause", cause, "fix", fix)
		note := fmt.Sprintf("Clients of more than %d localhost ports do not arrive. %s %s", localhostproxy.MaxPortEvents, cause, fix)
		c.events.WarnOnNode(nil, reasonIntercepted, note)
	}
}

func (c *Checker) reportRecovery(port localhostproxy.Port) {
	service := port.Service.NamespacedName
	c.logger.Info("Clients of a localhost port arrive again", "socket", port.Socket, "service", service)
	note := fmt.Sprintf("Clients of %s on node %s arrive again.", port.Socket, c.config.NodeName)
	c.events.OnPort(service, port.UID, port.Socket, v1.EventTypeNormal, localhostproxy.ReasonRecovered, note)
}

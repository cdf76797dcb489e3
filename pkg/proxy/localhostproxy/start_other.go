//go:build !linux

package localhostproxy

import (
	"errors"
	"fmt"
	"runtime"
)

func (p *Proxy) startDataPath() error {
	return fmt.Errorf("%w on %s: it needs Linux", errors.ErrUnsupported, runtime.GOOS)
}

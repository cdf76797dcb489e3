package handover

// Redirect is the kernel redirect. Its routes pass before the sockets do, so one of the two
// hooks always has each, and the predecessor's is gone before the successor serves.
type Redirect interface {
	Routes() []byte
	// Inherit installs a predecessor's Routes. settle is called when the transfer has ended, in whatever way.
	Inherit(routes []byte) (settle func())
	Close()
}

// noRedirect stands in where that is off.
type noRedirect struct{}

func (noRedirect) Routes() []byte        { return nil }
func (noRedirect) Inherit([]byte) func() { return func() {} }
func (noRedirect) Close()                {}

// bequest is a predecessor's routes, and what removes them from its own hook.
type bequest struct {
	routes   []byte
	withdraw func()
}

func (b bequest) send(w wire) error {
	if err := sendData(w, b.routes); err != nil {
		return err
	}
	if err := receiveAnswer(w); err != nil {
		return err
	}
	b.withdraw()
	return nil
}

// inheritRoutes returns a function to call later, even with an error.
func inheritRoutes(w wire, size int, redirect Redirect) (settle func(), err error) {
	routes, err := receiveData(w, size)
	if err != nil {
		return func() {}, err
	}
	settle = redirect.Inherit(routes)
	return settle, respond(w, nil)
}

package link

func (NoFilter) AdmitConnection(l Link, _ int) (Link, bool)     { return l, true }
func (NoFilter) AdmitDatagram(l Link, _, _ []byte) (Link, bool) { return l, true }

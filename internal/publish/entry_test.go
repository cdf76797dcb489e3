package publish

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func mustParse(t *testing.T, text string) Entry {
	t.Helper()
	entries, err := Parse([]string{text})
	if err != nil {
		t.Fatal(err)
	}
	return entries[0]
}

func TestEveryFormOfEntryIsRead(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1:80=web/front:8080":       "[192.0.2.1] 80 web/front 8080",
		"localhost:53=kube-system/dns:dns":  "[127.0.0.1 ::1] 53 kube-system/dns dns",
		"[2001:db8::1]:65535=a/b:1":         "[2001:db8::1] 65535 a/b 1",
		"[::ffff:192.0.2.1]:80=a/b:80":      "[192.0.2.1] 80 a/b 80",
		"169.254.20.10:53=a/b:53":           "[169.254.20.10] 53 a/b 53",
		"192.0.2.7/24:80=a/b:http-2":        "192.0.2.0/24 80 a/b http-2",
		"0.0.0.0/0:80=a/b:80":               "0.0.0.0/0 80 a/b 80",
		"::/0:80=a/b:80":                    "::/0 80 a/b 80",
		"[2001:db8::/64]:80=a/b:80":         "2001:db8::/64 80 a/b 80",
		" [2001:db8::]/64:80=a/b:8080-web ": "2001:db8::/64 80 a/b 8080-web",
	} {
		e := mustParse(t, text)
		var address any = e.fixed
		if e.within.IsValid() {
			address = e.within
		}
		if got := fmt.Sprintf("%v %d %s %s", address, e.port, e.service, &e.servicePort); got != want {
			t.Errorf("%q is read as %q, want %q", text, got, want)
		}
	}
}

func TestMalformedEntryIsNamedWithItsFault(t *testing.T) {
	const form = "the form is"
	for text, fault := range map[string]string{
		"":                           form,
		"localhost:80":               form,
		"80=a/b:80":                  form,
		"localhost:80=b:80":          form,
		"localhost:80=a/b":           form,
		":80=a/b:80":                 `"" is not an IP address`,
		"example.com:80=a/b:80":      "is not an IP address",
		"192.0.2.0/33:80=a/b:80":     "is not an IP address",
		"192.0].2.1:80=a/b:80":       "is not an IP address",
		"[192.0.2.0/24:80=a/b:80":    "is not an IP address",
		"::ffff:0:0/96:80=a/b:80":    "is not an IP address",
		"2001:db8::1:80=a/b:80":      "needs brackets",
		"0.0.0.0:80=a/b:80":          "use 0.0.0.0/0",
		"[::]:80=a/b:80":             "use ::/0",
		"224.0.0.1:80=a/b:80":        "cannot be served",
		"[fe80::1]:80=a/b:80":        "cannot be served",
		"[fd00::1%eth0]:80=a/b:80":   "cannot be served",
		"localhost:0=a/b:80":         `"0" is not a port`,
		"localhost:65536=a/b:80":     `"65536" is not a port`,
		"localhost:http=a/b:80":      `"http" is not a port`,
		"localhost:80=a/b:":          `"" is not a port`,
		"localhost:80=a/b:70000":     `"70000" is not a port`,
		"localhost:80=/b:80":         `"" cannot be the name`,
		"localhost:80=a/Web:80":      `"Web" cannot be the name`,
		"localhost:80=a/b:80/TCP":    "neither the number nor the name",
		"localhost:80=a/b:80,c/d:80": "neither the number nor the name",
	} {
		_, err := Parse([]string{"localhost:1=fine/entry:1", text})
		if err == nil || !strings.HasPrefix(err.Error(), fmt.Sprintf("%q: ", text)) || !strings.Contains(err.Error(), fault) {
			t.Errorf("%q gives the error %v, want one that names it and says %q", text, err, fault)
		}
	}
}

func TestEntriesThatCouldShareASocketCollide(t *testing.T) {
	for _, test := range []struct {
		first, second string
		collide       bool
	}{
		{"192.0.2.1:80", "192.0.2.1:80", true},
		{"localhost:80", "[::1]:80", true},
		{"localhost:80", "0.0.0.0/0:80", true},
		{"192.0.2.0/24:80", "192.0.2.1:80", true},
		{"192.0.2.0/25:80", "192.0.0.0/16:80", true},
		{"192.0.2.1:80", "192.0.2.1:81", false},
		{"192.0.2.1:80", "192.0.2.2:80", false},
		{"localhost:80", "192.0.2.0/24:80", false},
		{"0.0.0.0/0:80", "::/0:80", false},
	} {
		first, second := test.first+"=a/b:80", test.second+"=c/d:80"
		_, err := Parse([]string{first, second})
		want := "<nil>"
		if test.collide {
			want = fmt.Sprintf("%q collides with %q", second, first)
		}
		if fmt.Sprint(err) != want {
			t.Errorf("%s and %s give the error %v, want %s", first, second, err, want)
		}
	}
}

func TestTheFirstFaultInTheListIsTheOneNamed(t *testing.T) {
	const (
		high, low, wide = "192.0.2.9:80=a/b:80", "192.0.2.1:80=a/b:80", "192.0.2.0/24:80=a/b:80"
		dns, dnsAgain   = "localhost:53=a/b:53", "[::1]:53=a/b:53"
		malformed       = "nonsense"
	)
	collision := func(later, earlier string) string { return fmt.Sprintf("%q collides with %q", later, earlier) }
	for _, test := range []struct {
		texts []string
		want  string
	}{
		{[]string{dns, high, low, wide, dnsAgain}, collision(wide, high)},
		{[]string{wide, dns, high, low}, collision(high, wide)},
		{[]string{dns, high, dnsAgain, wide}, collision(dnsAgain, dns)},
		{[]string{low, wide, malformed}, collision(wide, low)},
		{[]string{low, malformed, wide}, `"nonsense": the form is ADDRESS:PORT=NAMESPACE/SERVICE:SERVICEPORT`},
	} {
		_, err := Parse(test.texts)
		if fmt.Sprint(err) != test.want {
			t.Errorf("%q give the error %v, want %s", test.texts, err, test.want)
		}
	}
}

func TestEntryCollidesWithAListenerOnItsSocket(t *testing.T) {
	e := mustParse(t, "192.0.2.0/24:80=a/b:80")
	for listener, want := range map[string]bool{
		"192.0.2.1:80": true, "0.0.0.0:80": true, "[::]:80": true,
		"192.0.2.1:81": false, "0.0.0.0:81": false, "127.0.0.1:80": false,
	} {
		if got := e.CollidesWith(netip.MustParseAddrPort(listener)); got != want {
			t.Errorf("CollidesWith(%s) = %t, want %t", listener, got, want)
		}
	}
}

package localhosthook

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestStalledLogDelaysNobodyAndLosesOnlyTheLinesThatAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lines = 3 * maxQueuedLines
		reader, stream := io.Pipe()
		dropped := 0
		q := startLogQueue(func() { dropped++ })
		defer close(q.writes)

		began := time.Now()
		for i := range lines {
			_, _ = fmt.Fprintln(q.to(stream), i)
		}
		if waited := time.Since(began); waited != 0 {
			t.Errorf("the callers waited for %s together", waited)
		}
		if kept := lines - dropped; kept < maxQueuedLines || kept > maxQueuedLines+1 {
			t.Fatalf("%d lines were kept", kept)
		}
		q.flush()
		if waited := time.Since(began); waited != flushTimeout {
			t.Errorf("an exit waited for %s", waited)
		}

		scanner := bufio.NewScanner(reader)
		for i := range maxQueuedLines {
			scanner.Scan()
			if scanner.Text() != fmt.Sprint(i) {
				t.Fatalf("line %d is %q", i, scanner.Text())
			}
		}
		_ = reader.Close()
	})
}

type slowStream struct {
	strings.Builder
}

func (s *slowStream) Write(text []byte) (int, error) {
	time.Sleep(flushTimeout / 10)
	return s.Builder.Write(text)
}

func TestExitWaitsForTheLinesOfASlowLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := startLogQueue(func() { t.Error("a line was dropped") })
		defer close(q.writes)
		stream := &slowStream{}
		for i := range 5 {
			_, _ = fmt.Fprint(q.to(stream), i)
		}
		q.flush()
		if got := stream.String(); got != "01234" {
			t.Errorf("the log has %q", got)
		}
	})
}

//go:build linux

package kubeproxy

import (
	"slices"
	"strings"

	"github.com/go-logr/logr"
)

// withoutMessages returns a logger that drops the messages with any of the
// given beginnings.
func withoutMessages(logger logr.Logger, prefixes ...string) logr.Logger {
	// The filter adds a stack frame between the caller and the sink.
	return logger.WithSink(messageFilter{logger.WithCallDepth(1).GetSink(), prefixes})
}

type messageFilter struct {
	logr.LogSink
	prefixes []string
}

func (f messageFilter) drops(message string) bool {
	return slices.ContainsFunc(f.prefixes, func(prefix string) bool { return strings.HasPrefix(message, prefix) })
}

func (f messageFilter) Info(level int, message string, keysAndValues ...any) {
	if !f.drops(message) {
		f.LogSink.Info(level, message, keysAndValues...)
	}
}

func (f messageFilter) Error(err error, message string, keysAndValues ...any) {
	if !f.drops(message) {
		f.LogSink.Error(err, message, keysAndValues...)
	}
}

func (f messageFilter) WithValues(keysAndValues ...any) logr.LogSink {
	return messageFilter{f.LogSink.WithValues(keysAndValues...), f.prefixes}
}

func (f messageFilter) WithName(name string) logr.LogSink {
	return messageFilter{f.LogSink.WithName(name), f.prefixes}
}

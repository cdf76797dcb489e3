package manifest

import (
	"bytes"
	"fmt"
	"io"
	"os"

	chartloader "helm.sh/helm/v4/pkg/chart/v2/loader"
	"helm.sh/helm/v4/pkg/strvals"
)

// Values are the chart's, as far as a user has given them.
type Values map[string]any

// Sources are the flags that Helm has for values.
type Sources struct {
	Files, JSON, Set, Strings []string
}

// Given reports whether there is any.
func (s Sources) Given() bool {
	return len(s.Files)+len(s.JSON)+len(s.Set)+len(s.Strings) > 0
}

// Read merges the sources in Helm's order. Helm's own function for this would link
// its registry client and its plugin runtime.
func (s Sources) Read(stdin io.Reader) (Values, error) {
	values := Values{}
	for _, path := range s.Files {
		more, err := readFile(path, stdin)
		if err != nil {
			return nil, fmt.Errorf("--values=%s: %w", path, err)
		}
		values = chartloader.MergeMaps(values, more)
	}
	for _, flag := range []struct {
		name  string
		texts []string
		parse func(string, map[string]any) error
	}{
		{"set-json", s.JSON, strvals.ParseJSON},
		{"set", s.Set, strvals.ParseInto},
		{"set-string", s.Strings, strvals.ParseIntoString},
	} {
		for _, text := range flag.texts {
			if err := flag.parse(text, values); err != nil {
				return nil, fmt.Errorf("--%s %s: %w", flag.name, text, err)
			}
		}
	}
	return values, nil
}

func readFile(path string, stdin io.Reader) (Values, error) {
	var text []byte
	var err error
	if path == "-" {
		text, err = io.ReadAll(stdin)
	} else {
		text, err = os.ReadFile(path)
	}
	if err != nil {
		return nil, err
	}
	return chartloader.LoadValues(bytes.NewReader(text))
}

package main

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const kettle = `package kitchen

type Kettle struct {
	// Volume is in litres. (Never more
	// than two.) It does not change.
	Volume    int
	VolumeMax int // a limit
	Lid       bool
}

func Boil(k Kettle) {
	fill(k)
	// Water is slow.
	wait(
		k,
	)
	if k.Lid {
		fill(k)
	}
	say("It boils. Pour it now. Enjoy.")
}
`

func TestEditsChangeOnlyTheirAnchor(t *testing.T) {
	for name, tc := range map[string]struct {
		edit     edit
		old, new string
	}{
		"before, above the comment": {edit{In: "Boil", At: "wait(", Do: before, Text: "heat()"}, "\t// Water", "\theat()\n\n\t// Water"},
		"before, below a trailing comment": {edit{In: "Kettle", At: "Lid", Do: before, Text: "Hot bool"},
			"\tLid       bool", "\tHot       bool\n\n\tLid bool"},
		"after, past the last line": {edit{In: "Boil", At: "wait(", Do: after, Text: "pour()"}, "\tif k.Lid", "\n\tpour()\n\tif k.Lid"},
		"condition":                 {edit{In: "Boil", At: "if k.Lid", Do: condition, Text: "&& dry"}, "if k.Lid", "if k.Lid && dry"},
		"argument in every call":    {edit{In: "Boil", At: "fill", Do: argument, Text: "tap"}, "fill(k)", "fill(k, tap)"},
		"argument on its own line":  {edit{In: "Boil", At: "wait", Do: argument, Text: "timer"}, "\t\tk,\n", "\t\tk,\n\t\ttimer,\n"},
		"parameter":                 {edit{In: "Boil", Do: parameter, Text: "tap Tap"}, "(k Kettle)", "(k Kettle, tap Tap)"},
		"reword a comment, by a whole-word anchor": {edit{In: "Kettle", At: "Volume", Do: reword, Span: [2]string{"(Never more than", ")"}, Text: "(Any\namount.)"},
			"(Never more\n\t// than two.)", "(Any\n\t// amount.)"},
		"reword a string": {edit{In: "Boil", At: "say(", Do: reword, Span: [2]string{"Pour", "."}, Text: "Let it\ncool."}, "Pour it now.", "Let it cool."},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := fileEdits{Edits: []edit{tc.edit}}.apply([]byte(kettle))
			if err != nil {
				t.Fatal(err)
			}
			if d := cmp.Diff(strings.ReplaceAll(kettle, tc.old, tc.new), string(got)); d != "" {
				t.Errorf("-want +got:\n%s", d)
			}
		})
	}
}

func TestAnEditThatCannotBePlacedSaysWhy(t *testing.T) {
	for want, e := range map[string]edit{
		`anchor "wait(" in Brew: declaration not found`: {In: "Brew", At: "wait(", Do: after},
		`anchor "pour(" in Boil: not found`:             {In: "Boil", At: "pour(", Do: after},
		`anchor "pour" in Boil: not found`:              {In: "Boil", At: "pour", Do: argument},
		`anchor "fill(" in Boil: found 2 times`:         {In: "Boil", At: "fill(", Do: after},
		`not an if statement`:                           {In: "Boil", At: "wait(", Do: condition},
		`not a function`:                                {In: "Kettle", Do: parameter},
		`no words from "Stir" to "."`:                   {In: "Boil", At: "say(", Do: reword, Span: [2]string{"Stir", "."}},
		`no words from "" to ""`:                        {In: "Boil", At: "say(", Do: reword},
		`unknown action "behind"`:                       {In: "Boil", At: "wait(", Do: "behind"},
		`anchor "wait(" in Boil does not parse`:         {In: "Boil", At: "wait(", Do: after, Text: "if {"},
	} {
		_, err := fileEdits{Edits: []edit{e}}.apply([]byte(kettle))
		wantError(t, err, want)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got error %v, want one with %q", err, part)
		}
	}
}

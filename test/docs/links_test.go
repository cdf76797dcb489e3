package docs

import (
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/yuin/goldmark/ast"
)

func (p page) destinations() []string {
	var all []string
	for _, link := range within[*ast.Link](p.root) {
		all = append(all, string(link.Destination))
	}
	for _, image := range within[*ast.Image](p.root) {
		all = append(all, string(image.Destination))
	}
	return all
}

var punctuation = regexp.MustCompile(`[^\w -]`)

// anchors are those that GitHub gives the headings.
func (p page) anchors() []string {
	var all []string
	for _, heading := range within[*ast.Heading](p.root) {
		words := punctuation.ReplaceAllString(strings.ToLower(p.textOf(heading)), "")
		all = append(all, strings.ReplaceAll(words, " ", "-"))
	}
	return all
}

func TestLinksLeadToAFileAndAHeading(t *testing.T) {
	for _, file := range filesIn(NewWithT(t), ".", ".md") {
		t.Run(strings.TrimPrefix(file, checkout+"/"), func(t *testing.T) {
			g := NewWithT(t)
			for _, destination := range mustRead(g, file).destinations() {
				link, err := url.Parse(destination)
				g.Expect(err).NotTo(HaveOccurred())
				if link.IsAbs() {
					continue
				}
				target := file
				if link.Path != "" {
					target = filepath.Join(filepath.Dir(file), link.Path)
				}
				g.Expect(target).To(BeAnExistingFile())
				if link.Fragment != "" {
					g.Expect(mustRead(g, target).anchors()).To(ContainElement(link.Fragment), "for the link to %s", destination)
				}
			}
		})
	}
}

func TestPagesThatTheCodeNamesExist(t *testing.T) {
	g := NewWithT(t)
	mention := regexp.MustCompile(`docs/[\w/-]+\.md`)
	for _, file := range filesIn(g, ".", ".go", ".sh", ".yaml", ".txt") {
		source, err := os.ReadFile(file)
		g.Expect(err).NotTo(HaveOccurred())
		for _, name := range mention.FindAllString(string(source), -1) {
			g.Expect(filepath.Join(checkout, name)).To(BeAnExistingFile(), "%s names it", file)
		}
	}
}

package render

import (
	"regexp"
	"strings"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

const templatesFile = `apiVersion: apiextensions.crossplane.io/v1
kind: Composition
metadata: {name: main}
spec:
  compositeTypeRef: {apiVersion: example.org/v1, kind: App}
  resources:
  - name: w
    base: {apiVersion: example.org/v1, kind: Widget, spec: {value: fixed}}
    patches:
    - {fromFieldPath: spec.size, toFieldPath: spec.size}
    - {type: ToCompositeFieldPath, fromFieldPath: status.id, toFieldPath: status.id}
  - name: later
    base: {apiVersion: example.org/v1, kind: Gadget}
    patches:
    - {fromFieldPath: status.id, toFieldPath: spec.after, policy: {fromFieldPath: Required}}
`

const withTemplates = "render xr.yaml composition.yaml"

func TestResourcesMode(t *testing.T) {
	p := newProject(t)
	p.write("composition.yaml", templatesFile)
	p.write("observed.yaml", liveWidget)
	for _, command := range []string{withTemplates, "composition " + withTemplates} {
		docs := p.run(command).documents("warning: composition.yaml:12: left out for now")
		if len(docs) != 2 {
			t.Fatalf("want the XR and one resource, got %v", docs)
		}
		p.check(docs[1], h.Has("spec", parse("{size: 2, value: fixed}")), h.Has("metadata.generateName", "app-"))

		docs = p.run(command + " -x -o observed.yaml").documents()
		p.check(docs[0], h.Has("status.id", "i-1"), h.Has("spec.size", 2), h.Cond("Ready", "False", "later, w"))
		p.check(docs[1], h.Has("metadata.name", "app-live"))
	}
	p.check(p.run("composition " + withTemplates).documents()[0], h.Has("spec.resourceRefs[0].kind", "Widget"), h.Has("spec.resourceRefs[1].kind", "Gadget"))
	p.contains(p.run(withTemplates+" -o observed.yaml --diff --check-spin").output("no loop: pass 3"), `+ spec.value: "fixed"`, "0 to create, 1 to change, 0 to delete")

	p.write("composition.yaml", strings.Replace(templatesFile, "fromFieldPath: spec.size, ", "", 1))
	p.run(withTemplates).fails("composition.yaml:7:", "fromFieldPath")
}

func TestTemplatesWithoutNames(t *testing.T) {
	p := newProject(t)
	p.write("xr.yaml", xrFile+"status: {id: i-1}")
	p.write("composition.yaml", regexp.MustCompile(`- name: \w+\n +`).ReplaceAllString(templatesFile, "- "))
	for _, command := range []string{withTemplates, "composition " + withTemplates} {
		p.write("before.yaml", p.run(command).output())
		p.equal(p.run(command+" -o before.yaml --diff --check-spin").output("no loop"), "0 to create, 0 to change, 0 to delete, 2 unchanged.\n")
	}
}

func TestTemplateThatLoops(t *testing.T) {
	p := newProject(t)
	p.write("composition.yaml", strings.Replace(templatesFile, "fromFieldPath: status.id, toFieldPath: status.id",
		"fromFieldPath: spec.size, toFieldPath: spec.size, transforms: [{type: math, math: {type: Multiply, multiply: 2}}]", 1))
	p.run(withTemplates+" --check-spin").fails(`composition.yaml:7: UnstableOutput: spec.size of resource "w"`, "spec.size of the XR")
}

func TestReadinessOfAProviderConfig(t *testing.T) {
	p := newProject(t, func(c *call) { c.compose("c", "apiVersion: example.org/v1, kind: ProviderConfig, metadata: {name: c}") })
	p.write("before.yaml", p.run("render FILES").output())
	for _, command := range []string{"render", "composition render"} {
		p.check(p.run(command + " FILES -o before.yaml").documents()[0], h.Ready)
		p.check(p.run(command + " FILES -o before.yaml --readiness=strict").documents()[0], h.Cond("Ready", "False", "Unready resources: c"))
	}
}

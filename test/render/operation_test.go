package render

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/protobuf/encoding/protowire"

	h "github.com/stillplane/stillplane/test/harness"
)

const operationFile = `apiVersion: ops.crossplane.io/v1alpha1
kind: Operation
metadata:
  name: rotate
  labels:
    team: a
spec:
  mode: Pipeline
  pipeline:
  - step: one
    functionRef:
      name: fn
    input:
      apiVersion: example.org/v1
      kind: Input
      size: 2
    credentials:
    - {name: login, source: Secret, secretRef: {namespace: system, name: login}}
    - {name: nothing, source: None}
    requirements:
      requiredResources:
      - {requirementName: settings, apiVersion: v1, kind: ConfigMap, namespace: one, matchLabels: {use: me}}
`

const (
	watchedFile  = "{apiVersion: v1, kind: ConfigMap, metadata: {name: seen, namespace: one, uid: u1, resourceVersion: '7'}}"
	settingsFile = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings, namespace: one, labels: {use: me}}}"
	loginFile    = "{apiVersion: v1, kind: Secret, metadata: {name: login, namespace: system}, data: {user: YW5u}}"

	operationFiles = " operation.yaml functions.yaml -e settings.yaml --function-credentials login.yaml"
	everyFlag      = operationFiles + " -w watched.yaml -ro"
)

// parentFile has the same pipeline, as a template.
func parentFile(kind, fields string) string {
	_, spec, _ := strings.Cut(operationFile, "spec:\n")
	return fmt.Sprintf("apiVersion: ops.crossplane.io/v1alpha1\nkind: %s\nmetadata: {name: parent, uid: p1}\nspec:\n  %s\n  operationTemplate:\n    metadata: {labels: {team: a}}\n    spec:\n    %s",
		kind, fields, strings.ReplaceAll(spec, "\n", "\n    "))
}

var (
	cronFile  = parentFile("CronOperation", `schedule: "@daily"`)
	watchFile = parentFile("WatchOperation", "watch: {apiVersion: v1, kind: ConfigMap}")
)

// operating reports all that it is given. It desires one resource, as Crossplane
// prints several in no set order.
func operating(c *call) {
	var given []string
	for _, key := range []string{"settings", "ops.crossplane.io/watched-resource"} {
		for _, item := range c.req.GetRequiredResources()[key].GetItems() {
			given = append(given, h.Object(item.GetResource().AsMap()).Name())
		}
	}
	c.compose("w", "apiVersion: example.org/v1, kind: Widget, metadata: {name: w, namespace: one}, spec: {size: %d}", h.Object(c.req.GetInput().AsMap()).Int("size"))
	c.rsp.Output = toStruct("{given: %s, user: %q, observed: %t, context: %s}",
		h.JSON(given), c.req.GetCredentials()["login"].GetCredentialData().GetData()["user"], c.req.GetObserved() != nil, h.JSON(c.req.GetContext().AsMap()))
	c.rsp.Context = toStruct("{left: behind}")
	c.rsp.Results = []*fnv1.Result{{Severity: fnv1.Severity_SEVERITY_NORMAL, Message: "fine"}, {Severity: fnv1.Severity_SEVERITY_WARNING, Message: "careful"}}
}

func newOperation(t *testing.T, f function) *project {
	p := newProject(t, f)
	for name, text := range map[string]string{"operation.yaml": operationFile, "watched.yaml": watchedFile, "settings.yaml": settingsFile, "login.yaml": loginFile} {
		p.write(name, text)
	}
	return p
}

func TestOperationOutput(t *testing.T) {
	p := newOperation(t, operating)
	p.equal(p.run("alpha render op"+everyFlag+" -c --context-values key=1").output(), p.golden("operation-classic.yaml"))
	p.equal(p.run("operation render"+everyFlag).output(), p.golden("operation-current.yaml"))

	const withContext = everyFlag + " -c --context-values key=1"
	current := p.run("operation render" + withContext)
	docs := current.documents()
	p.check(docs[0], h.Has("status.pipeline[0].output.context.key", 1), h.Len("spec.pipeline", 1))
	p.check(docs[len(docs)-1], h.Has("fields.left", "behind"))
	p.equal(p.run("alpha render op"+withContext+" --crossplane-binary "+binary).output(), current.stdout.String())

	if docs := p.run("alpha render op" + operationFiles).documents(); len(docs) != 2 || docs[0].Get("spec") != nil {
		t.Errorf("with no flag of output it printed %v", docs)
	}
}

func TestOperationOfAParentOrOfACluster(t *testing.T) {
	p := newOperation(t, operating)
	finished := operationFile + "status: {failures: 9, conditions: [{type: Succeeded, status: 'False', reason: PipelineError}]}\n"
	for file, name := range map[string]string{cronFile: "parent", watchFile: "parent", finished: "rotate"} {
		p.write("operation.yaml", file)
		p.check(p.run("operation render" + operationFiles).documents()[0], h.Cond("Succeeded", "True"),
			h.Has("kind", "Operation"), h.Has("metadata.name", name), h.Has("metadata.labels.team", "a"), h.Has("status.appliedResources", 1))
	}
}

func TestStepThatNamesAnImage(t *testing.T) {
	p := newOperation(t, oneWidget)
	address, _ := serve(t, operating)
	digest := "@sha256:" + strings.Repeat("a", 64)
	pinned := func(file string) string {
		return strings.Replace(file, "functionRef:\n      name: fn", "function: registry.invalid/fn:v1"+digest, 1)
	}
	p.write("operation.yaml", pinned(operationFile))
	p.write("composition.yaml", pinned(compositionFile))
	p.write("functions.yaml", functionDocument("any", "registry.invalid/fn"+digest, "runtime: Development", "runtime-development-target: "+address))
	for _, command := range []string{
		"render FILES", "operation render" + operationFiles, "operation render" + operationFiles + " --crossplane-binary " + binary,
		"operation render operation.yaml --function-credentials login.yaml -a render.crossplane.io/runtime=Development,render.crossplane.io/runtime-development-target=" + address,
	} {
		p.check(p.run(command).documents()[1], h.Has("kind", "Widget"))
	}
}

func TestOperationThatCannotBeRendered(t *testing.T) {
	p := newOperation(t, fatal)
	edit := func(file, from, to string) string { return strings.Replace(file, from, to, 1) }
	for want, file := range map[string]string{
		`operation.yaml:10: pipeline step "one" returned a fatal result: no luck`: operationFile,
		`operation.yaml:2: App "app" is not an Operation`:                         xrFile,
		"operation.yaml:1: the Operation's apiVersion":                            edit(operationFile, "v1alpha1", "v1"),
		`operation.yaml:8: the mode is "Other"`:                                   edit(operationFile, "mode: Pipeline", "mode: Other"),
		`operation.yaml:13: step "one" calls the unknown function "absent"`:       edit(cronFile, "name: fn", "name: absent"),
		`operation.yaml:18: step "one" needs the Secret "other"`:                  edit(operationFile, "name: login}", "name: other}"),
		`operation.yaml:11: the function of step "one" has no digest`:             edit(operationFile, "functionRef:\n      name: fn", "function: registry.invalid/fn:v1"),
		"spec.pipeline has no steps":                                              edit(cronFile, "operationTemplate", "template"),
	} {
		p.write("operation.yaml", file)
		p.run("operation render" + operationFiles).fails(want)
	}
	p.write("operation.yaml", operationFile)
	p.run("alpha render op" + operationFiles).fails("no luck")
	p.write("watched.yaml", watchedFile+"\n---\n"+settingsFile)
	p.run("alpha render op"+everyFlag).fails("watched.yaml:3:", "the watched resource alone")
	p.run("operation render" + operationFiles + " -a bare").exits(80)
}

func TestOperationsResourceNeedsAName(t *testing.T) {
	p := newOperation(t, oneWidget)
	p.run("operation render" + operationFiles).fails(`desired resource "w": it needs a metadata.name`)
}

func (p *project) operationRequest(f function) []byte {
	address, _ := serve(p.TB, f)
	return field(3, objectField(1, operationFile), field(2, field(1, []byte("fn")), field(2, []byte(address))), objectField(3, settingsFile), objectField(4, loginFile))
}

var (
	cronRequest  = field(4, objectField(1, cronFile), field(2, protowire.AppendVarint(protowire.AppendTag(nil, 1, protowire.VarintType), 1700000000)))
	watchRequest = field(5, objectField(1, watchFile), objectField(2, watchedFile))
)

func TestEngineForOperations(t *testing.T) {
	p := newProject(t)
	out := p.values([]byte(p.engine(p.operationRequest(operating)).output()), 3)[0]
	p.check(p.objects(out, 1)[0], h.Cond("Succeeded", "True"), h.Has("metadata.resourceVersion", "999"), h.Has("status.appliedResources", nil),
		h.Has("status.pipeline[0].output.user", "ann"))
	p.check(p.objects(out, 2)[0], h.Has("spec.size", 2))
	p.equal(string(p.values(out, 3)[1]), string(bytes.Join([][]byte{
		field(1, []byte("Warning")), field(2, []byte("RunPipelineStep")), field(3, []byte(`Pipeline step "one": careful`))}, nil)))
	p.check(p.objects(out, 4)[0], h.Has("matchLabels.labels.use", "me"))

	out = p.values(p.engine(p.operationRequest(fatal)).exits(3, "no luck").stdout.Bytes(), 3)[0]
	p.check(p.objects(out, 1)[0], h.Cond("Succeeded", "Unknown"), h.Cond("Synced", "False", "no luck"), h.Has("status.failures", 1))

	p.check(p.objects(p.values([]byte(p.engine(cronRequest).output()), 4)[0], 1)[0], h.Has("kind", nil), h.Has("metadata.name", "parent-1700000000"),
		h.Has("metadata.labels", parse("{team: a, ops.crossplane.io/cronoperation: parent}")), h.Has("metadata.ownerReferences[0].uid", "p1"))
	// printf '/v1, Kind=ConfigMap/one/seen/u1/7' | sha256sum
	p.check(p.objects(p.values([]byte(p.engine(watchRequest).output()), 5)[0], 1)[0], h.Has("metadata.name", "parent-86b2976"),
		h.Has("spec.pipeline[0].requirements.requiredResources[1].name", "seen"), h.Has("metadata.annotations[ops.crossplane.io/watched-resource-resourceversion]", "7"))
}

// TestOperationsRenderAsInCrossplane keeps the files in testdata honest, and
// compares the two engines.
func TestOperationsRenderAsInCrossplane(t *testing.T) {
	classic, cli, core := peer(t, "CROSSPLANE_CLASSIC_CLI"), peer(t, "CROSSPLANE_CLI"), peer(t, "CROSSPLANE_CORE")
	p := newOperation(t, operating)
	// Crossplane prints the time of day, and before v2.5 no count of what it applied.
	varying := regexp.MustCompile(`(?m)^  appliedResources: \d+\n|\d{4}-\d\d-\d\dT[\d:]+Z`)
	alike := func(got, want string) {
		t.Helper()
		p.equal(varying.ReplaceAllString(got, ""), varying.ReplaceAllString(want, ""))
	}
	p.equal(p.command(classic, "alpha render op"+everyFlag+" -c --context-values key=1").output(), p.golden("operation-classic.yaml"))
	for _, pair := range [][2]string{{cli, core}, {cli, binary}, {binary, core}} {
		alike(p.command(pair[0], "operation render"+everyFlag+" --crossplane-binary "+pair[1]).output(), p.golden("operation-current.yaml"))
	}
	const withContext = "operation render" + everyFlag + " -c --context-values key=1 --crossplane-binary "
	alike(p.command(cli, withContext+binary).output(), p.command(cli, withContext+core).output())
	alike(p.command(binary, withContext+core).output(), p.command(binary, withContext+binary).output())
	for _, file := range []string{cronFile, watchFile} {
		p.write("operation.yaml", file)
		p.equal(p.run("alpha render op"+everyFlag).output(), p.command(classic, "alpha render op"+everyFlag).output())
		alike(p.run("operation render"+everyFlag).output(), p.command(cli, "operation render"+everyFlag+" --crossplane-binary "+core).output())
	}

	for _, c := range []struct {
		kind    protowire.Number
		request []byte
		code    int
	}{{3, p.operationRequest(operating), 0}, {3, p.operationRequest(fatal), 3}, {4, cronRequest, 0}, {5, watchRequest, 0}} {
		var answers []string
		for _, engine := range []string{binary, core} {
			in := p.command(engine, "internal render")
			in.cmd.Stdin = bytes.NewReader(c.request)
			out := p.values(in.exits(c.code).stdout.Bytes(), c.kind)[0]
			answers = append(answers, fmt.Sprintf("%s\n%s\n%q\n%s", h.JSON(p.objects(out, 1)), h.JSON(p.objects(out, 2)), p.values(out, 3), h.JSON(p.objects(out, 4))))
		}
		alike(answers[0], answers[1])
	}
}

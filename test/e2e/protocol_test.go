package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/protobuf/types/known/structpb"

	h "github.com/stillplane/stillplane/test/harness"
)

const anyPort = "127.0.0.1:0"

func TestStepsPassOnDesiredStateAndContext(t *testing.T) {
	w := parallel(t)
	first := w.Function("first", func(c *h.Call) {
		if len(c.Req.GetContext().GetFields())+len(c.Req.GetDesired().GetResources()) > 0 {
			t.Errorf("the first step inherited %v and %v", c.Req.GetContext(), c.Req.GetDesired())
		}
		meta := c.Req.GetMeta()
		if len(meta.GetTag()) != 64 || !slices.Contains(meta.GetCapabilities(), fnv1.Capability_CAPABILITY_REQUIRED_SCHEMAS) {
			t.Errorf("the request's meta is %v", meta)
		}
		c.Put("kept", w.widgets, "")
		c.Put("dropped", w.widgets, "")
		c.Rsp.Context = c.Struct("greeting: %s", c.Input.Str("value"))
	})
	second := w.Function("second", func(c *h.Call) {
		delete(c.Rsp.GetDesired().GetResources(), "dropped")
		c.Status("value: %s", c.Req.GetContext().AsMap()["greeting"])
	})
	w.Composition("main", w.xrs, first.Step("first", h.Input("value: hello")), second.Step("second"))
	w.start("app", "spec: {}")
	w.xrs.Expect("app", statusValue("hello"))
	w.Still()
	w.Must(same("Widgets", field(w.widgets.List(), "metadata.name"), []string{"app-kept"}))
}

func TestOnlyTheStatusOfTheDesiredXRIsUsed(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		c.Rsp.Desired.Composite.Resource = c.Struct("{metadata: {labels: {a: b}}, spec: {value: theirs}, status: {value: set}}")
	})
	w.start("app", "spec: {value: mine}")
	w.Still()
	w.xrs.Expect("app", value("mine"), statusValue("set"), h.Has("metadata.labels.a", nil))
}

func TestResultsAndConditions(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		switch c.XR.Str("spec.value") {
		case "fatal":
			c.Condition("Quota", fnv1.Status_STATUS_CONDITION_FALSE, "Exceeded", "none left")
			c.Fatal("cannot go on")
		case "silent":
		default:
			c.Condition("Database", fnv1.Status_STATUS_CONDITION_TRUE, "Reachable", "it answers")
			c.Condition("Ready", fnv1.Status_STATUS_CONDITION_FALSE, "Forged", "")
			c.Result(fnv1.Severity_SEVERITY_NORMAL, "made it")
			c.Rsp.Results = append(c.Rsp.Results, &fnv1.Result{Severity: fnv1.Severity_SEVERITY_WARNING, Reason: new("Costly"), Message: "mind the bill"})
		}
	})
	w.start("app", "spec: {}")
	w.xrs.Expect("app", h.Cond("Database", "True", "Reachable", "it answers"))
	w.AwaitEvent("app", "Normal", "ComposeResources", `Pipeline step "render": made it`)
	w.AwaitEvent("app", "Warning", "Costly", `Pipeline step "render": mind the bill`)

	w.xrs.Patch("app", "spec: {value: silent}")
	w.xrs.Await("app", h.Synced)
	w.xrs.Expect("app", h.Cond("Database", "True"))

	w.xrs.Patch("app", "spec: {value: fatal}")
	w.xrs.Await("app", failing(`pipeline step "render" returned a fatal result: cannot go on`))
	w.xrs.Expect("app", h.Ready, h.Cond("Quota", "False", "Exceeded"), h.Cond("Database", "Unknown", "FatalError"))
}

func TestCredentialsReachOnlyTheirStep(t *testing.T) {
	const password = "correct-horse-battery"
	w := parallel(t)
	fn := w.Function("fn", func(c *h.Call) {
		got := string(c.Req.GetCredentials()["db"].GetCredentialData().GetData()["password"])
		if trusted := c.Input.Str("value") == "trusted"; trusted != (got == password) {
			t.Errorf("the step with input %v got the password %q", c.Input, got)
		}
	})
	credentials := fmt.Sprintf("credentials: [{name: db, source: Secret, secretRef: {namespace: %s, name: db-login}}]", w.ID)
	w.Composition("main", w.xrs, fn.Step("first", h.Input("value: trusted"), credentials), fn.Step("second"))
	w.xrs.Create("app", "spec: {}")
	w.xrs.Await("app", failing("db-login"))

	w.Secrets().Create("db-login", "stringData: {password: %s}", password)
	xr := w.xrs.Await("app", h.Synced)
	if strings.Contains(h.JSON(xr)+h.JSON(w.Events("app"))+w.Core().Log(), password) {
		t.Error("the password is in the XR, an event or the log")
	}
}

func TestFunctionThatSpeaksOnlyV1beta1(t *testing.T) {
	w := parallel(t)
	fn := w.NewFunction("fn", w.one)
	fn.ServeBeta(anyPort)
	fn.Register("dns:///" + fn.Address)
	w.Composition("main", w.xrs, fn.Step("render"))
	w.start("app", "spec: {value: beta}")
	w.widgets.Expect("app-w", value("beta"))
}

func TestCallsFollowTheFunctionsRevision(t *testing.T) {
	w := parallel(t)
	old := w.pipeline(w.one)
	w.start("app", "spec: {value: old}")
	w.Settle()

	upgraded := w.NewFunction("upgraded", func(c *h.Call) { c.Put("w", w.widgets, "spec: {value: upgraded}") })
	upgraded.Serve(anyPort)
	w.FunctionRevisions().Patch(old.Name, "status: {endpoint: 'dns:///%s'}", upgraded.Address)
	w.widgets.Await("app-w", value("upgraded"))
}

// padded creates a Composition whose first step hands the second a context of
// spec.count megabytes.
func (w world) padded() {
	w.T.Helper()
	pad := w.Function("pad", func(c *h.Call) {
		text := structpb.NewStringValue(strings.Repeat("x", c.XR.Int("spec.count")*1e6))
		c.Rsp.Context = &structpb.Struct{Fields: map[string]*structpb.Value{"pad": text}}
	})
	measure := w.Function("measure", func(c *h.Call) {
		c.Status("step: %d", len(c.Req.GetContext().GetFields()["pad"].GetStringValue())/1e6)
	})
	w.Composition("main", w.xrs, pad.Step("pad"), measure.Step("measure"))
}

func TestElevenMegabyteMessage(t *testing.T) {
	w := parallel(t)
	w.padded()
	w.start("app", "spec: {count: 11}")
	w.xrs.Expect("app", h.Has("status.step", 11))
}

func TestMessageOverTheLimitNamesTheFlag(t *testing.T) {
	w := alone(t)
	w.RestartCore("--max-function-message-size=2097152")
	w.padded()
	w.start("small", "spec: {count: 1}")
	w.xrs.Create("large", "spec: {count: 3}")
	w.xrs.Await("large", failing(`"pad"`, "--max-function-message-size"))
}

package e2e

import (
	"crypto/rand"
	"errors"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

// backsOff asserts that an XR's next few retries take as long as a doubling
// delay from one second would, and returns what they cost.
func (w world) backsOff(fn *h.Function, xr string) *h.Meter {
	w.T.Helper()
	m, start := w.Meter(), time.Now()
	fn.AwaitCalls(xr, fn.Calls()[xr]+4)
	if took := time.Since(start); took < 5*time.Second {
		w.T.Errorf("four retries took only %s", took)
	}
	return m
}

func TestFailingFunctionBacksOffAndDeletesNothing(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*h.Call){
		"Fatal": func(c *h.Call) { c.Fatal("out of order, request " + rand.Text()) },
		"Error": func(c *h.Call) { c.Err = errors.New("out of order, request " + rand.Text()) },
	} {
		t.Run(name, func(t *testing.T) {
			w := parallel(t)
			fn := w.pipeline(func(c *h.Call) {
				if c.XR.Str("spec.value") == "bad" {
					fail(c)
					return
				}
				w.one(c)
			})
			w.start("app", "spec: {value: good}")
			widget := w.widgets.Get("app-w")
			w.Settle()

			w.xrs.Patch("app", "spec: {value: bad}")
			w.xrs.Await("app", failing(`"render"`, "out of order"), h.Ready)
			w.AwaitEvent("app", "Warning", "ComposeResources", "out of order")
			// At most a status and an event for each new message.
			w.AtMost(8, w.backsOff(fn, "app").Writes())
			w.widgets.Expect("app-w", untouched(widget))

			w.start("other", "spec: {value: good}")
			w.xrs.Patch("app", "spec: {value: better}")
			w.xrs.Await("app", h.Synced)
			w.widgets.Expect("app-w", value("better"))
		})
	}
}

func TestMissingFunctionIsNamedUntilInstalled(t *testing.T) {
	w := parallel(t)
	fn := w.NewFunction("fn", w.one)
	w.Composition("main", w.xrs, fn.Step("render"))
	w.xrs.Create("app", "spec: {}")
	w.xrs.Await("app", failing(fn.Name))

	fn.Serve(anyPort)
	fn.Register("dns:///" + fn.Address)
	w.xrs.Await("app", h.Synced, h.Ready)
}

func TestUnreachableFunctionIsNamedUntilItIsBack(t *testing.T) {
	w := parallel(t)
	fn := w.NewFunction("fn", w.one)
	stop := fn.Serve(anyPort)
	fn.Register("dns:///" + fn.Address)
	w.Composition("main", w.xrs, fn.Step("render"))
	w.start("app", "spec: {value: old}")
	widget := w.widgets.Get("app-w")

	stop()
	w.xrs.Patch("app", "spec: {value: new}")
	w.xrs.Await("app", failing(fn.Name))
	w.widgets.Expect("app-w", untouched(widget))
	fn.Serve(fn.Address)
	w.widgets.Await("app-w", value("new"))
}

func TestFunctionWithoutTheCapabilityInvalidatesThePipeline(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(w.one)
	w.start("app", "spec: {}")
	widget := w.widgets.Get("app-w")

	w.FunctionRevisions().Patch(fn.Name, "status: {capabilities: [operation]}")
	w.AwaitRevision(w.Name("main"), 1, h.Cond("ValidPipeline", "False", "MissingCapabilities", fn.Name))
	w.xrs.Await("app", failing("does not have a valid function pipeline", fn.Name))
	w.widgets.Expect("app-w", untouched(widget))

	w.FunctionRevisions().Patch(fn.Name, "status: {capabilities: [Composition]}")
	w.xrs.Await("app", h.Synced)
}

func TestUnusableCompositionIsNamedAndDeletesNothing(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(w.one)
	w.start("app", "spec: {}")
	widget := w.widgets.Get("app-w")

	foreign := w.Composition("foreign", w.Own("Other", h.Namespaced), fn.Step("render"))
	w.xrs.Patch("app", "spec: {%s}", using(foreign))
	w.xrs.Await("app", failing(foreign))

	w.xrs.Patch("app", "spec: {%s}", using(w.Name("later")))
	w.xrs.Await("app", failing(w.Name("later")))
	w.widgets.Expect("app-w", untouched(widget))

	w.Composition("later", w.xrs, fn.Step("render"))
	w.xrs.Await("app", h.Synced)
	w.widgets.Expect("app-w", untouched(widget))
}

func TestRejectedResourceHoldsUpNoSibling(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(func(c *h.Call) {
		c.Compose("bad", w.widgets, "spec: {size: %d}", c.XR.Int("spec.count"))
		c.Put("good", w.widgets, "")
	})
	w.xrs.Create("app", "spec: {count: -1}")
	xr := w.xrs.Await("app", failing("bad", "spec.size", "greater than or equal to 0"), h.Len("spec.crossplane.resourceRefs", 2))
	w.widgets.Expect("app-good")

	m := w.backsOff(fn, "app")
	w.AtMost(0, m.Writes().To(w.xrs))
	w.xrs.Patch("app", "spec: {count: 1}")
	w.xrs.Await("app", h.Synced)
	w.Must(same("Widgets", field(w.widgets.List(), "metadata.name"), field(xr.List("spec.crossplane.resourceRefs"), "name")))
}

func TestBadResourceIsExplainedUntilCorrected(t *testing.T) {
	w := parallel(t)
	forbidden := w.Kind("private."+w.Group+"/v1", "Vault").Install()
	missing := w.Own("Later", h.Namespaced)
	global := w.Own("Global", h.Cluster).Install()
	bad := map[string]struct {
		compose func(*h.Call)
		want    []string
	}{
		"forbidden": {func(c *h.Call) { c.Put("x", forbidden, "") }, []string{"vaults", "not allowed"}},
		"missing":   {func(c *h.Call) { c.Put("x", missing, "") }, []string{"Later"}},
		"misspelt":  {func(c *h.Call) { c.Put("x", w.Own("Wigdet", h.Namespaced), "") }, []string{"Wigdet"}},
		"illegal":   {func(c *h.Call) { c.Compose("x", w.widgets, "metadata: {name: Not_A_Name}") }, []string{"Not_A_Name"}},
		"unknown":   {func(c *h.Call) { c.Put("x", w.widgets, "spec: {colour: red}") }, []string{"colour"}},
		"global":    {func(c *h.Call) { c.Put("x", global, "") }, []string{"cluster scoped", "Global"}},
		"required":  {func(c *h.Call) { c.Require("r", forbidden.ByName("any")) }, []string{"vaults"}},
	}
	fn := w.Function("fn", func(c *h.Call) {
		w.one(c)
		if tc, ok := bad[c.XR.Name()]; ok && strings.Contains(c.Input.Str("value"), c.XR.Name()) {
			tc.compose(c)
		}
	})
	w.Composition("main", w.xrs, fn.Step("render"))
	for name := range bad {
		w.start(name, "spec: {}")
	}
	before := w.widgets.List()

	w.setInput(fn, "forbidden missing misspelt illegal unknown global required")
	for name, tc := range bad {
		w.xrs.Await(name, failing(tc.want...))
	}
	w.start("healthy", "spec: {}")
	for _, widget := range before {
		w.widgets.Expect(widget.Name(), untouched(widget))
	}

	// Neither of these touches the XRs or their Composition.
	w.Grant(forbidden.Group())
	missing.Install()
	for _, name := range []string{"forbidden", "missing", "required"} {
		w.xrs.Await(name, h.Synced)
	}
	w.setInput(fn, "forbidden missing required")
	w.xrs.AwaitAll(len(bad)+1, h.Synced, h.Ready)
	w.Still()
}

package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

// neverRewrites asserts that core is still, and that more passes over the XR
// "app" write none of its resources.
func (w world) neverRewrites(fn *h.Function) {
	w.T.Helper()
	w.Still()
	m := w.Meter()
	for i := range 3 {
		calls := fn.Calls()["app"]
		w.xrs.Patch("app", "metadata: {labels: {pass: '%d'}}", i)
		fn.AwaitCalls("app", calls+1)
	}
	w.Settle()
	w.AtMost(0, m.Writes())
}

func TestNullsAndEmptiesAreWrittenOnce(t *testing.T) {
	w := parallel(t)
	bodies := map[string]string{
		"timestamp": "spec: {manifest: {apiVersion: v1, kind: ConfigMap, metadata: {name: a, creationTimestamp: null, labels: {}}}}",
		"metadata":  "{metadata: {creationTimestamp: null, labels: {}, annotations: {}}, spec: {}}",
		"empties":   "spec: {tags: [], keyedTags: [], free: {object: {}, list: [], nothing: null, text: ''}}",
		"status":    "{spec: {value: a}, status: {phase: Echoed}}",
	}
	fn := w.pipeline(func(c *h.Call) {
		for name, body := range bodies {
			c.Put(name, w.widgets, "%s", body)
		}
		c.Put("echo", w.widgets, "{spec: {}, status: %s}", h.JSON(c.Observed("echo").Get("status")))
	})
	m := w.Meter()
	w.start("app", "spec: {}")
	w.widgets.As("provider").Patch("app-echo", h.ReadyPatch)
	w.neverRewrites(fn)
	w.AtMost(len(bodies)+1, m.Writes().To(w.widgets))
}

func TestDefaultedAndNormalisedValuesAreWrittenOnce(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(func(c *h.Call) {
		c.Put("service", w.Kind("v1", "Service"), "spec: {ports: [{port: 80}]}")
		c.Put("deployment", w.Kind("apps/v1", "Deployment"), `spec: {selector: {matchLabels: {a: b}}, template: {
		  metadata: {creationTimestamp: null, labels: {a: b}},
		  spec: {hostNetwork: false, containers: [{name: c, image: none, ports: [{containerPort: 80}], resources: {limits: {cpu: 0.5, memory: 1024Mi}}}]}}}`)
	})
	w.start("app", "spec: {}")
	w.neverRewrites(fn)
}

func TestProviderMayAddToWhatItDoesNotContest(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(func(c *h.Call) { c.Put("w", w.widgets, "spec: {keyedTags: [{key: ours, value: a}]}") })
	w.start("app", "spec: {}")
	m := w.Settle()

	w.widgets.As("provider").Apply("app-w", "spec: {size: 7, keyedTags: [{key: theirs, value: b}]}")
	w.neverRewrites(fn)
	w.AtMost(0, m.Writes())
	w.widgets.Expect("app-w", h.Has("spec.size", 7), h.Len("spec.keyedTags", 2))
}

func TestLossyConversionIsStill(t *testing.T) {
	w := parallel(t)
	const version = "{name: %s, served: true, storage: %t, schema: {openAPIV3Schema: %s}}"
	lossy := w.Own("Lossy", h.Namespaced).InstallWith(fmt.Sprintf("%s, versions: ["+version+", "+version+"]", w.Conversion(),
		"v1", false, h.WidgetSchema, "v2", true, strings.Replace(h.WidgetSchema, "other: {type: string},", "", 1)))
	fn := w.pipeline(func(c *h.Call) { c.Put("l", lossy, "spec: {value: kept, other: lost}") })
	w.start("app", "spec: {}")
	lossy.Expect("app-l", value("kept"), h.Has("spec.other", nil))
	w.neverRewrites(fn)

	lossy.Patch("app-l", "spec: {value: drifted}")
	lossy.Await("app-l", value("kept"))
}

func TestMutatingWebhookIsStill(t *testing.T) {
	w := parallel(t)
	w.widgets.Mutate(func(o h.Object) []h.Object {
		patch := []h.Object{{"op": "add", "path": "/spec/value", "value": strings.ToUpper(o.Str("spec.value"))}}
		if len(o.List("spec.tags")) == 1 {
			patch = append(patch, h.Object{"op": "add", "path": "/spec/tags/-", "value": h.Object{"key": "injected"}})
		}
		return patch
	})
	fn := w.pipeline(func(c *h.Call) { c.Put("w", w.widgets, "spec: {value: quiet, other: right, tags: [{key: ours}]}") })
	w.start("app", "spec: {}")
	w.widgets.Expect("app-w", value("QUIET"), h.Len("spec.tags", 2))
	w.neverRewrites(fn)

	w.widgets.Patch("app-w", "spec: {other: drifted}")
	w.widgets.Await("app-w", h.Has("spec.other", "right"))
	w.Still()
}

func TestGitOpsToolReapplyingAnXRIsStill(t *testing.T) {
	w := parallel(t)
	w.pipeline(w.one)
	apply := func(n int) {
		w.xrs.As("gitops").Apply("app", "{metadata: {annotations: {gitops.example.org/tracking-id: app, gitops.example.org/sync: '%d'}}, spec: {value: a}}", n)
	}
	apply(0)
	w.xrs.Await("app", h.Synced, h.Ready)
	m := w.Settle()

	for range 5 {
		apply(0)
	}
	w.Settle()
	w.Must(same("calls after unchanged applies", m.Calls(), 0))
	for n := range 10 {
		apply(n)
		time.Sleep(100 * time.Millisecond)
	}
	w.Still()
	w.AtMost(0, m.Writes())
}

func TestOneNameInTenNamespacesKeepsItsOrder(t *testing.T) {
	w := newWorld(suite.Parallel(t), h.Cluster)
	var namespaces []string
	for i := range 10 {
		namespaces = append(namespaces, w.Name(fmt.Sprint(i)))
		w.Namespace(namespaces[i])
	}
	fn := w.pipeline(func(c *h.Call) {
		for i := range namespaces {
			c.Compose(fmt.Sprint("w", i), w.widgets, "metadata: {name: same, namespace: %s}", namespaces[i*3%10])
		}
	})
	w.xrs.Create("app", "spec: {}")
	xr := w.xrs.Await("app", h.Synced)
	w.Must(same("refs", field(xr.List("spec.crossplane.resourceRefs"), "namespace"), namespaces))
	w.neverRewrites(fn)
}

func TestFunctionConditionIsStill(t *testing.T) {
	w := parallel(t)
	fn := w.pipeline(func(c *h.Call) {
		c.Condition("Database", fnv1.Status_STATUS_CONDITION_TRUE, "Reachable", "")
		c.Rsp.GetConditions()[0].Target = fnv1.Target_TARGET_COMPOSITE_AND_CLAIM.Enum()
		c.Status("conditions: %s", h.JSON(c.XR.List("status.conditions")))
	})
	w.start("app", "spec: {}")
	w.xrs.Expect("app", h.Cond("Database", "True"))
	w.neverRewrites(fn)
}

func TestValuePassesThroughXRStatus(t *testing.T) {
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		c.Put("source", w.widgets, "")
		c.Status("value: %q", c.Observed("source").Str("status.id"))
		c.Put("sink", w.widgets, "spec: {value: %q}", c.XR.Str("status.value"))
	})
	w.start("app", "spec: {}")
	for i := range 10 {
		w.widgets.As("provider").Patch("app-source", "status: {id: id-%d}", i)
		w.widgets.Await("app-sink", value(fmt.Sprint("id-", i)))
	}
	w.Still()
}

func TestTokenRotatesOnItsTTL(t *testing.T) {
	const ttl = 2 * time.Second
	w := parallel(t)
	var mu sync.Mutex
	var token int
	var expires time.Time
	w.pipeline(func(c *h.Call) {
		mu.Lock()
		defer mu.Unlock()
		if time.Until(expires) < ttl/4 {
			token, expires = token+1, time.Now().Add(ttl)
		}
		c.Put("token", w.widgets, "spec: {size: %d}", token)
		c.TTL(ttl)
	})
	w.start("app", "spec: {}")
	w.widgets.Await("app-token", atLeast("spec.size", 7))
	w.NeverDamped()
}

func atLeast(path string, n int) h.Check {
	return func(o h.Object) error {
		if got := o.Int(path); got < n {
			return fmt.Errorf("%s is %d, want at least %d", path, got, n)
		}
		return nil
	}
}

func TestRolloutStepsOnItsOwnStatus(t *testing.T) {
	const steps = 20
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		size := min(c.Observed("w").Int("status.reached")+1, steps)
		c.Put("w", w.widgets, "spec: {size: %d}", size)
		c.Status("step: %d", size)
	})
	w.widgets.As("provider").Provide(func(o h.Object) string {
		if o.Int("status.reached") == o.Int("spec.size") {
			return ""
		}
		return fmt.Sprintf("status: {reached: %d}", o.Int("spec.size"))
	})
	w.xrs.Create("app", "spec: {}")
	w.widgets.Await("app-w", h.Has("status.reached", steps))
	w.Still()
}

func TestHundredResourcesRevealedOneByOne(t *testing.T) {
	const depth = 100
	w := parallel(t)
	w.pipeline(func(c *h.Call) {
		for i := range depth {
			if c.Compose(fmt.Sprint("w", i), w.widgets, "").GetReady() != fnv1.Ready_READY_TRUE {
				break
			}
		}
	})
	w.widgets.As("provider").Provide(h.MarkReady)
	w.xrs.Create("app", "spec: {}")
	// Each wait is for progress, as a hundred round trips may outlast one.
	for i := 10; i < depth; i += 10 {
		w.xrs.Await("app", h.Not(fmt.Sprintf("spec.crossplane.resourceRefs[%d]", i), nil))
	}
	w.xrs.Await("app", h.Ready, h.Len("spec.crossplane.resourceRefs", depth))
	w.Still()
}

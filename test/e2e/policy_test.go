package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

func (w world) policies() h.Kind {
	return w.Kind("apiextensions.crossplane.io/v1alpha1", "DampingPolicy").In("")
}

// policy creates a DampingPolicy for the fights of this test's Compositions.
func (w world) policy(suffix, fields string) string {
	w.T.Helper()
	name := w.Name(suffix)
	w.policies().Temporary(name, `spec: {priority: 10, match: "composition.name.startsWith('%s')", when: "spin.cause == 'Fight'", %s}`, w.ID, fields)
	w.policies().Await(name, h.Ready)
	return name
}

// awaitWrites waits for n more writes to the contested Widget.
func (w world) awaitWrites(n int) {
	w.T.Helper()
	m := w.Meter()
	w.Eventually(func() error {
		if got := len(m.Writes().Named("app-contested")); got < n {
			return fmt.Errorf("core wrote the Widget %d times, want %d", got, n)
		}
		return nil
	})
}

// holds asserts that core stops writing for longer than the default policy's
// first delay.
func (w world) holds() {
	w.T.Helper()
	m := w.Settle()
	time.Sleep(6 * time.Second)
	w.AtMost(0, m.Writes())
}

func TestPolicyChangesApplyLive(t *testing.T) {
	w := parallel(t)
	name := w.policy("tags", "action: Backoff, delay: duration('10m')")
	w.fight()
	w.xrs.Await("app", damped(name))
	w.holds()

	w.policies().Patch(name, "spec: {delay: duration('1s')}")
	w.awaitWrites(3)

	w.policies().Patch(name, "spec: {action: Pause}")
	w.holds()
	w.widgets.Patch("app-contested", "spec: {other: drifted}")
	w.Settle()
	w.widgets.Expect("app-contested", h.Has("spec.other", "drifted"))

	w.policies().Patch(name, "spec: {action: Yield}")
	w.widgets.Await("app-contested", h.Has("spec.other", ""), h.Len("spec.tags", 2))
	w.holds()

	// No delay that a policy can ask for lets this many through in time.
	w.policies().Patch(name, "spec: {action: Observe, delay: duration('10m')}")
	w.awaitWrites(30)
	w.xrs.Expect("app", damped(name))

	w.policies().Patch(name, `spec: {match: "resource.kind == 'Other'"}`)
	w.xrs.Await("app", damped(), func(xr h.Object) error {
		return same("the policy is named", xr.Is(damped(name)), false)
	})
	w.staysSlow()
}

func TestHighestMatchingPolicyDecides(t *testing.T) {
	w := parallel(t)
	low, high := w.policy("low", "action: Pause"), w.policy("high", "action: Yield")
	w.policies().Patch(high, "spec: {priority: 20}")
	w.fight()
	w.xrs.Await("app", damped(high))
	w.policies().Delete(high)
	w.xrs.Await("app", damped(low))
}

func TestYieldNeverRemovesAField(t *testing.T) {
	w := parallel(t)
	w.policy("tags", "action: Yield")
	history := w.widgets.Record()
	stopProvider := w.fight()
	w.holds()
	stopProvider()

	// Each of these applies omits the tags.
	for i := range 3 {
		w.xrs.Patch("app", "spec: {value: edit-%d}", i)
		w.widgets.Await("app-contested", h.Has("spec.other", fmt.Sprint("edit-", i)))
	}
	w.widgets.Expect("app-contested", h.Len("spec.tags", 2))

	// A create sends everything, so core owns the tags, and must keep sending them.
	w.widgets.Delete("app-contested")
	w.widgets.Await("app-contested", h.Len("spec.tags", 1))
	w.xrs.Patch("app", "spec: {value: again}")
	w.widgets.Await("app-contested", h.Has("spec.other", "again"), h.Len("spec.tags", 1))

	w.widgets.As("tagger").Patch("app-contested", "spec: {tags: [{key: theirs}]}")
	w.xrs.Patch("app", "spec: {count: 1}")
	w.widgets.Await("app-contested", h.Has("spec.tags[0].value", "value-1"))

	for _, o := range history() {
		if o.Name() == "app-contested" && len(o.List("spec.tags")) == 0 {
			t.Fatalf("version %s has no tags", o.Str("metadata.resourceVersion"))
		}
	}
}

func TestYieldAndPauseSurviveARestart(t *testing.T) {
	w := alone(t)
	fn := w.Function("fn", w.contested)
	w.widgets.As("tagger").Provide(h.AddTag)
	for _, action := range []string{"Yield", "Pause"} {
		name := strings.ToLower(action)
		composition := w.Composition(name, w.xrs, fn.Step("render"))
		w.policies().Patch(w.policy(name, "action: "+action), `spec: {match: "composition.name == '%s'"}`, composition)
	}
	w.Settle()
	for _, name := range []string{"yield", "pause"} {
		w.xrs.Create(name, "spec: {%s}", using(w.Name(name)))
		w.xrs.Await(name, damped(w.Name(name)))
	}
	m, calls := w.Settle(), fn.Calls()

	w.RestartCore()
	for xr, n := range calls {
		fn.AwaitCalls(xr, n+1)
	}
	w.Settle()
	w.AtMost(0, m.Writes().To(w.widgets))
	w.xrs.AwaitAll(2, damped("Fight", "spec.tags"))

	w.requestReconcile("pause", "now")
	w.Eventually(func() error {
		return same("the paused Widget was written", len(m.Writes().Named("pause-contested")) > 0, true)
	})
}

func TestBadPolicyIsReportedAndTheDefaultProtects(t *testing.T) {
	t.Parallel()
	position := regexp.MustCompile(`\d+:\d+`)
	ten := "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]"
	for name, tc := range map[string]struct{ field, expression string }{
		"Syntax":    {"when", "spin.level >"},
		"Unknown":   {"when", "spin.levle > 1"},
		"WrongType": {"delay", "'soon'"},
		"RunTime":   {"when", "1 / (spin.level - spin.level) > 0"},
		"Costly":    {"when", strings.Repeat(ten+".all(x, ", 7) + "spin.level >= 0" + strings.Repeat(")", 7)},
	} {
		t.Run(name, func(t *testing.T) {
			w := parallel(t)
			policy := w.policy("bad", "action: Backoff, delay: duration('10m')")
			w.policies().Patch(policy, "spec: {%s: %q}", tc.field, tc.expression)
			w.fight()
			message := w.policies().Await(policy, h.Cond("Ready", "False", tc.field)).Condition("Ready").Str("message")
			if !position.MatchString(message) {
				t.Errorf("the message has no line:column: %s", message)
			}
			w.staysSlow()
			w.xrs.Expect("app", h.Synced, h.Ready)

			w.policies().Patch(policy, `spec: {when: "spin.cause == 'Fight'", delay: duration('10m')}`)
			w.policies().Await(policy, h.Ready)
			w.xrs.Await("app", damped(policy))
		})
	}
}

func TestNegativeDelayStillDamps(t *testing.T) {
	w := parallel(t)
	w.policy("negative", "action: Backoff, delay: duration('-1h')")
	w.fight()
	m, start := w.Meter(), time.Now()
	w.awaitWrites(3)
	w.AtMost(3+2*int(time.Since(start).Seconds()), m.Writes().To(w.widgets))
}

func TestCircuitBreakerFlagsAreAccepted(t *testing.T) {
	e := suite.Alone(t)
	log := e.SecondCore("--circuit-breaker-burst=5", "--circuit-breaker-refill-rate=0.5", "--circuit-breaker-cooldown=1m").Log()
	n := 0
	for line := range strings.Lines(log) {
		if strings.Contains(line, "circuit-breaker") && strings.Contains(line, "DampingPolicy") {
			n++
		}
	}
	e.Must(same("log lines on what replaces them", n, 1))
}

package harness

import (
	"fmt"
	"strings"
)

// A Check says what is wrong with an object.
type Check func(Object) error

// Has checks the value at a path. Nil stands for no value.
func Has(path string, want any) Check {
	return func(o Object) error {
		if got := JSON(o.Get(path)); got != JSON(want) {
			return fmt.Errorf("%s is %s, want %s", path, got, JSON(want))
		}
		return nil
	}
}

// Not checks that the value at a path is any other.
func Not(path string, unwanted any) Check {
	return func(o Object) error {
		if JSON(o.Get(path)) == JSON(unwanted) {
			return fmt.Errorf("%s is %s, want another value", path, JSON(unwanted))
		}
		return nil
	}
}

// Len checks the length of the list at a path.
func Len(path string, want int) Check {
	return func(o Object) error {
		if got := len(o.List(path)); got != want {
			return fmt.Errorf("%s has %d items, want %d", path, got, want)
		}
		return nil
	}
}

// Cond checks a condition's status, and that its reason and message hold all
// the texts.
func Cond(conditionType, status string, texts ...string) Check {
	return func(o Object) error {
		c := o.Condition(conditionType)
		if c.Str("status") != status || !containsAll(c.Str("reason")+" "+c.Str("message"), texts) {
			return fmt.Errorf("want %s=%s with %q, have:%s", conditionType, status, texts, o.describeConditions())
		}
		return nil
	}
}

// Ready checks that an object has the condition Ready.
func Ready(o Object) error { return Cond("Ready", "True")(o) }

// Synced checks that an XR's present generation was composed without error.
func Synced(o Object) error {
	if got, want := o.Condition("Synced").Int("observedGeneration"), o.Int("metadata.generation"); got != want {
		return fmt.Errorf("want Synced for generation %d, have:%s", want, o.describeConditions())
	}
	return Cond("Synced", "True", "ReconcileSuccess")(o)
}

func containsAll(s string, texts []string) bool {
	for _, text := range texts {
		if !strings.Contains(s, text) {
			return false
		}
	}
	return true
}

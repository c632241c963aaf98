package harness

import (
	"testing"
)

// Bare returns an Env on a control plane of its own, where nothing is installed
// and nothing granted. It is for a test that runs core itself, through Command,
// so whatever needs the suite's Core must not be called.
func Bare(tb testing.TB) *Env {
	tb.Helper()
	return bare(tb, &Suite{})
}

// Bare is the function Bare, without building the binary a second time.
func (e *Env) Bare() *Env {
	e.T.Helper()
	return bare(e.T, &Suite{Binary: e.suite.binary})
}

func bare(tb testing.TB, s *Suite) *Env {
	tb.Helper()
	e := &Env{T: tb, ID: "bare", Group: "example.org", suite: s, alone: true}
	tb.Cleanup(func() { e.Must(s.Stop()) })
	e.Must(s.startPlane(tb.Context()))
	e.Namespace(e.ID)
	return e
}

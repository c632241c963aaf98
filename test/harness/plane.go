package harness

import "github.com/stillplane/stillplane/internal/devplane"

// Plane returns the control plane, for programs and clients of the test's own.
func (e *Env) Plane() *devplane.Plane { return e.suite.plane }

package harness

import (
	"os"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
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

// Binary returns STILLPLANE_BINARY, or builds the checkout for this test.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := findBinary(tb.Context(), os.Getenv("STILLPLANE_BINARY"), tb.TempDir())
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// ChartRules returns what Crossplane v2's chart grants core.
func ChartRules() []rbacv1.PolicyRule { return chartRules() }

// UseCertificates sets the ca.crt, tls.crt and tls.key of the functions that are
// served from now on.
func (e *Env) UseCertificates(files map[string][]byte) {
	e.T.Helper()
	e.mustBeAlone()
	e.suite.functionTLS = files
}

// RBACManagerRules are no more than Crossplane's charts grant the RBAC manager,
// as a YAML flow sequence.
const RBACManagerRules = `[
  {apiGroups: [""], resources: [events], verbs: [create, update, patch, delete]},
  {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]},
  {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch]},
  {apiGroups: [apiextensions.crossplane.io], resources: [compositeresourcedefinitions], verbs: [get, list, watch]},
  {apiGroups: [pkg.crossplane.io], resources: [providerrevisions], verbs: [get, list, watch]},
  {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch]},
  {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], verbs: [get, list, watch, create, update, patch, escalate, bind]},
  {apiGroups: [rbac.authorization.k8s.io], resources: [clusterrolebindings], verbs: ["*"]},
  {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, patch, delete]}]`

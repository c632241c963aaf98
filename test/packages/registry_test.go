package packages

import (
	"fmt"
	"net/http"
	"strings"

	h "github.com/stillplane/stillplane/test/harness"
)

func down(w http.ResponseWriter, _ *http.Request) bool {
	http.Error(w, "closed for repairs", http.StatusServiceUnavailable)
	return true
}

// about returns a package's metadata, with fields of its spec. Its name makes
// each test's images, and so their entries in core's cache, its own.
func (w *world) about(kind string, fields ...string) string {
	return fmt.Sprintf("{apiVersion: meta.pkg.crossplane.io/v1, kind: %s, metadata: {name: %s}, spec: {%s}}", kind, w.ID, strings.Join(fields, ", "))
}

// release returns a comment that sets one version's image apart from another's.
func release(version string) string { return "# " + version }

func (w *world) needs(kind, repository, constraint string) string {
	return fmt.Sprintf("dependsOn: [{apiVersion: pkg.crossplane.io/v1, kind: %s, package: %q, version: %q}]", kind, w.Prefix+repository, constraint)
}

// version returns a version of a CRD whose spec has string fields.
func version(name string, storage bool, fields ...string) string {
	var properties []string
	for _, f := range fields {
		properties = append(properties, f+": {type: string}")
	}
	return fmt.Sprintf("{name: %s, served: true, storage: %t, schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {%s}}}}}}",
		name, storage, strings.Join(properties, ", "))
}

// kind returns a cluster-scoped kind in the packages' group.
func (w *world) kind(name string) h.Kind { return w.Kind(w.group+"/v1", name).In("") }

// crd returns a kind's CRD, with the given versions or else v1.
func crd(k h.Kind, versions ...string) string {
	if len(versions) == 0 {
		versions = []string{version("v1", true, "size")}
	}
	return crdWith(k, "versions: ["+strings.Join(versions, ", ")+"]")
}

func crdWith(k h.Kind, fields string) string {
	return fmt.Sprintf("{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %s, creationTimestamp: null}, spec: {group: %s, scope: Cluster, names: {kind: %s, plural: %s}, %s}}",
		k.CRDName(), k.Group(), k.Kind, k.Plural, fields)
}

// served waits until a kind's CRD is established, and returns it.
func (w *world) served(k h.Kind, checks ...h.Check) h.Object {
	w.T.Helper()
	return w.CRDs().Await(k.CRDName(), append(checks, h.Cond("Established", "True"))...)
}

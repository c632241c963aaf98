package packages

import (
	"fmt"
	"testing"

	h "github.com/stillplane/stillplane/test/harness"
)

func TestAFamilySharesItsKinds(t *testing.T) {
	w := parallel(t)
	about := fmt.Sprintf("{apiVersion: meta.pkg.crossplane.io/v1alpha1, kind: Provider, metadata: {name: a, labels: {pkg.crossplane.io/provider-family: %s}}, spec: {controller: {}}}", w.ID)
	_, storage := w.install(w.providers, "storage", w.Push("storage:v1.0.0", about, crd(w.kind("Bucket"))))
	system := "crossplane:provider:" + storage + ":system"
	w.roles.Await(system, controlledBy(storage), h.Has("rules[0].resources", []string{"buckets", "buckets/status"}))

	// The same label, from another publisher.
	outsider := w.Env.Registry()
	_, impostor := w.install(w.providers, "impostor", outsider.Push("impostor:v1.0.0", about, crd(w.kind("Trojan"))))
	w.roles.Await("crossplane:provider:"+impostor+":system", h.Has("rules[0].resources", []string{"trojans", "trojans/status"}))

	family, _ := w.install(w.providers, "family", w.Push("family:v1.0.0", about, crd(w.kind("ProviderConfig"))))
	w.roles.Await(system, h.Has("rules[0].resources", []string{"buckets", "buckets/status", "providerconfigs", "providerconfigs/status"}))
	w.providers.Delete(family)
	w.roles.Await(system, h.Has("rules[0].resources", []string{"buckets", "buckets/status"}))

	w.bindings.Patch(system, "subjects: [{kind: User, name: intruder}]")
	w.bindings.Await(system, h.Has("subjects", []h.Object{{"kind": "ServiceAccount", "name": storage, "namespace": h.SystemNamespace}}))
}

func TestAnXRDsRoles(t *testing.T) {
	w := parallel(t)
	xrd := w.SubmitXRD("App", h.Cluster, h.XRSchema).CRDName()
	view := "crossplane:composite:" + xrd + ":aggregate-to-view"
	labels := h.Object{"rbac.crossplane.io/aggregate-to-view": "true", "rbac.crossplane.io/aggregate-to-ns-view": "true"}
	w.roles.Await(view, controlledBy(xrd), h.Has("metadata.labels", labels), h.Has("rules[0].verbs", []string{"get", "list", "watch"}))
	w.roles.Patch(view, "metadata: {labels: {rbac.crossplane.io/aggregate-to-admin: 'true'}}")
	w.roles.Await(view, h.Has("metadata.labels", labels))
	w.roles.Delete(view)
	w.roles.Await(view)
}

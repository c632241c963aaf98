package rbac

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	xpv2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	"github.com/google/go-cmp/cmp"
	rbacv1 "k8s.io/api/rbac/v1"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
)

func describe(roles []*rbacv1.ClusterRole) (lines []string) {
	for _, r := range roles {
		lines = append(lines, r.Name+" "+strings.ReplaceAll(fmt.Sprint(slices.Sorted(maps.Keys(r.Labels))), labelPrefix+"aggregate-to-", ""))
		for _, rule := range r.Rules {
			lines = append(lines, fmt.Sprint(rule.APIGroups, rule.Resources, rule.Verbs))
		}
	}
	return lines
}

func TestCompositeRoles(t *testing.T) {
	xrd := &xpv1.CompositeResourceDefinition{}
	xrd.Name, xrd.Spec.Group, xrd.Spec.Names.Plural, xrd.Spec.ClaimNames = "xs.g", "g", "xs", &extv1.CustomResourceDefinitionNames{Plural: "cs"}
	want := []string{
		"crossplane:composite:xs.g:aggregate-to-crossplane [crossplane]",
		"[g] [xs xs/status] [*]", "[g] [xs/finalizers] [update]", "[g] [cs cs/status] [*]", "[g] [cs/finalizers] [update]",
		"crossplane:composite:xs.g:aggregate-to-edit [admin edit ns-admin ns-edit]", "[g] [xs xs/status] [*]", "[g] [cs cs/status] [*]",
		"crossplane:composite:xs.g:aggregate-to-view [ns-view view]", "[g] [xs xs/status] [get list watch]", "[g] [cs cs/status] [get list watch]",
		"crossplane:composite:xs.g:aggregate-to-browse [browse]", "[g] [xs xs/status] [get list watch]",
	}
	if diff := cmp.Diff(want, describe(compositeRoles(xrd))); diff != "" {
		t.Error(diff)
	}
}

func TestProviderRoles(t *testing.T) {
	revision := func(image, family string, crds ...string) pkgv1.ProviderRevision {
		var r pkgv1.ProviderRevision
		r.Name, r.Spec.Package, r.Labels = "r", image, map[string]string{pkgv1.LabelProviderFamily: family}
		for _, name := range crds {
			r.Status.ObjectRefs = append(r.Status.ObjectRefs, xpv2.TypedReference{APIVersion: "apiextensions.k8s.io/v1", Kind: "CustomResourceDefinition", Name: name})
		}
		return r
	}
	rev := revision("r.io/org/a:v1", "f", "cs.y.io", "bs.x.io", "secrets", "deployments.apps")
	others := []pkgv1.ProviderRevision{
		rev, revision("org/b:v1", "f", "as.y.io"),
		revision("r.io/other/c:v1", "f", "no.x.io"), revision("s.io/org/c:v1", "f", "no.x.io"), revision("r.io/org/c:v1", "g", "no.x.io"),
	}
	const y, x = "[y.io] [as as/status cs cs/status] ", "[x.io] [bs bs/status] "
	want := []string{
		"crossplane:provider:r:aggregate-to-edit [admin crossplane edit]", y + "[*]", x + "[*]",
		"crossplane:provider:r:aggregate-to-view [view]", y + "[get list watch]", x + "[get list watch]",
		"crossplane:provider:r:system [rbac.crossplane.io/system]", y + "[get list watch update patch create]", x + "[get list watch update patch create]",
		"[y.io x.io] [*/finalizers] [update]", "[ coordination.k8s.io] [secrets configmaps events leases] [*]",
	}
	if diff := cmp.Diff(want, describe(providerRoles(&rev, others, "r.io", nil))); diff != "" {
		t.Error(diff)
	}
	if roles := providerRoles(new(revision("r.io/org/a:v1", "")), others, "", nil); roles != nil {
		t.Errorf("a provider of nothing has %q", describe(roles))
	}
}

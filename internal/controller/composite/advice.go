package composite

import (
	"fmt"
	"slices"
	"strings"

	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/compose"
)

// adviseOnReadiness names the resources that the XR would wait on for ever.
func (p *pass) adviseOnReadiness() {
	if p.plan.CompositeReady != fnv1.Ready_READY_UNSPECIFIED || p.deleting() {
		return
	}
	fix := "Have a function mark it ready"
	if p.plan.Merge {
		fix = "Give its template readinessChecks, of type None if existing is enough"
	}
	for _, t := range p.tasks {
		if t.Ready == fnv1.Ready_READY_UNSPECIFIED && p.observed.byName[t.Name] != nil && t.live != nil && p.neverReady(t) {
			p.warn("NeverReady", fmt.Sprintf("Composed resource %q is a %s, which reports no Ready condition, so this XR cannot become ready. %s", t.Name, t.ref.Kind, fix))
		}
	}
}

func (p *pass) neverReady(t *task) bool {
	conditions, gvk := apply.Conditions(t.live), t.ref.GVK()
	builtIn := !strings.Contains(gvk.Group, ".") || gvk.Group == "networking.k8s.io"
	switch {
	case slices.ContainsFunc(conditions, func(c corev2.Condition) bool { return c.Type == corev2.TypeReady || c.Type == corev2.TypeSynced }):
		return false
	case !t.informer.Mapping().HasStatus:
		return t.live.Object["status"] == nil
	case builtIn:
		// Functions know how to judge these, and say nothing until they are ready.
		return p.plan.Merge && gvk.Kind != "Pod"
	}
	return allTrue(conditions)
}

// adviseOnDeletion says so if the Composition's deletion policy has no effect.
func (p *pass) adviseOnDeletion() {
	asked := p.selection.Revision.Spec.DeletionPolicy
	if !compose.Waits(asked) || asked == p.selection.Deletion {
		return
	}
	why := "mode Resources has no pipeline"
	if p.kind.layout == compose.Legacy {
		why = "its scope is LegacyCluster"
	} else if !p.Catalog.DeletionPolicies {
		why = "Crossplane runs without --enable-function-controlled-deletion"
	}
	p.warn(compose.ReasonIgnored, fmt.Sprintf("The Composition's deletionPolicy is %s, but this XR's is %s, because %s", asked, p.selection.Deletion, why))
}

// adviseOnScope names what the Composition sets that only a legacy XR has use for.
func (p *pass) adviseOnScope() {
	if p.kind.layout != compose.Legacy && p.selection.Revision.Spec.WriteConnectionSecretsToNamespace != nil {
		p.warn(compose.ReasonIgnored, "The Composition's writeConnectionSecretsToNamespace has no effect, because only an XR of scope LegacyCluster has a connection Secret; compose a Secret instead")
	}
}

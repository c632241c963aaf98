package explain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"

	"github.com/stillplane/stillplane/internal/spin"
)

// A Damped is an XR or a claim with spin under way.
type Damped struct {
	APIVersion  string    `json:"apiVersion"`
	Kind        string    `json:"kind"`
	Namespace   string    `json:"namespace,omitempty"`
	Name        string    `json:"name"`
	Composition string    `json:"composition,omitempty"`
	Ready       bool      `json:"ready"`
	Since       time.Time `json:"since"`

	// Episodes counts them all. Spin has those that the XR spells out.
	Episodes int              `json:"episodes"`
	Spin     []spin.Diagnosis `json:"spin,omitempty"`
}

// List returns the damped XRs of one namespace, or of the whole cluster if that
// is empty, worst first. Beside an error, it returns those that it could read.
func (c *Cluster) List(ctx context.Context, namespace string) ([]Damped, error) {
	groups, err := c.discovery.ServerPreferredResources()
	// XRs are custom resources, and those are not served by a group that can fail.
	if err != nil && !discovery.IsGroupDiscoveryFailedError(err) {
		return []Damped{}, fmt.Errorf("cannot read the API server's kinds: %w", err)
	}
	var kinds []schema.GroupVersionResource
	for _, group := range groups {
		for _, r := range group.APIResources {
			if (slices.Contains(r.Categories, "composite") || slices.Contains(r.Categories, "claim")) && (r.Namespaced || namespace == "") {
				kinds = append(kinds, schema.FromAPIVersionAndKind(group.GroupVersion, "").GroupVersion().WithResource(r.Name))
			}
		}
	}
	found, errs := make([][]Damped, len(kinds)), make([]error, len(kinds))
	each(kinds, func(i int, kind schema.GroupVersionResource) { found[i], errs[i] = c.damped(ctx, kind, namespace) })
	all := append([]Damped{}, slices.Concat(found...)...)
	slices.SortFunc(all, worse)
	return all, errors.Join(errs...)
}

func (c *Cluster) damped(ctx context.Context, kind schema.GroupVersionResource, namespace string) ([]Damped, error) {
	var found []Damped
	for options := (metav1.ListOptions{Limit: 500}); ; {
		page, err := c.client.Resource(kind).Namespace(namespace).List(ctx, options)
		if apierrors.IsNotFound(err) {
			return nil, nil // Its XRD has just been deleted.
		}
		if err != nil {
			return found, fmt.Errorf("cannot list %s: %w", kind.GroupResource(), err)
		}
		for _, xr := range page.Items {
			if d, ok := dampedOf(&xr); ok {
				found = append(found, d)
			}
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			return found, nil
		}
	}
}

func dampedOf(xr *unstructured.Unstructured) (Damped, bool) {
	n := newNode(xr)
	s, damped := n.episodes()
	return Damped{
		APIVersion: n.APIVersion, Kind: n.Kind, Namespace: n.Namespace, Name: n.Name, Composition: n.Composition,
		Ready: n.Ready == "True", Since: n.condition(xpv1.TypeResponsive).LastTransitionTime.Time,
		Episodes: max(len(s.Diagnoses)+s.More, 1), Spin: s.Diagnoses,
	}, damped
}

// worse puts first an XR that is not ready, then one with more episodes, then
// one that has spun for longer.
func worse(a, b Damped) int {
	if a.Ready != b.Ready {
		if b.Ready {
			return -1
		}
		return 1
	}
	return cmp.Or(cmp.Compare(b.Episodes, a.Episodes), a.Since.Compare(b.Since),
		cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Name, b.Name))
}

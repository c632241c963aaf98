package watch

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A Mapping says where the API server serves a kind.
type Mapping struct {
	Resource   schema.GroupVersionResource
	Namespaced bool
	// HasStatus is set if the kind has a status subresource.
	HasStatus bool
}

// An UnknownKindError means that the API server does not serve a kind.
type UnknownKindError struct {
	GVK schema.GroupVersionKind

	// Served is another version in which the kind is served, if there is one.
	Served string
}

func (e *UnknownKindError) Error() string {
	msg := fmt.Sprintf("the API server does not serve kind %q in version %q", e.GVK.Kind, e.GVK.GroupVersion())
	if e.Served != "" {
		return fmt.Sprintf("%s; use version %q", msg, e.Served)
	}
	return msg + "; check the spelling, or install its CRD"
}

// discover asks the API server every time. A cached answer would be wrong
// once a CRD is recreated with another plural or scope.
func (h *Hub) discover(ctx context.Context, gvk schema.GroupVersionKind) (Mapping, error) {
	m, found, err := h.lookup(ctx, gvk)
	if found || err != nil {
		return m, err
	}
	unknown := &UnknownKindError{GVK: gvk}
	if gvk.Group == "" {
		return m, unknown
	}
	var group metav1.APIGroup
	if err := h.getDiscovery(ctx, &group, "apis", gvk.Group); err != nil {
		return m, err
	}
	for _, v := range group.Versions {
		if v.Version == gvk.Version {
			continue
		}
		if _, found, err = h.lookup(ctx, gvk.GroupKind().WithVersion(v.Version)); err != nil {
			return m, err
		} else if found {
			unknown.Served = v.Version
			break
		}
	}
	return m, unknown
}

func (h *Hub) lookup(ctx context.Context, gvk schema.GroupVersionKind) (Mapping, bool, error) {
	var list metav1.APIResourceList
	if err := h.getDiscovery(ctx, &list, PathOf(gvk.GroupVersion())); err != nil {
		return Mapping{}, false, err
	}
	for _, r := range list.APIResources {
		if r.Kind == gvk.Kind && !strings.Contains(r.Name, "/") {
			status := slices.ContainsFunc(list.APIResources, func(sub metav1.APIResource) bool { return sub.Name == r.Name+"/status" })
			return Mapping{Resource: gvk.GroupVersion().WithResource(r.Name), Namespaced: r.Namespaced, HasStatus: status}, true, nil
		}
	}
	return Mapping{}, false, nil
}

// getDiscovery leaves into empty if nothing is served at the path.
func (h *Hub) getDiscovery(ctx context.Context, into runtime.Object, path ...string) error {
	err := h.discovery.RESTClient().Get().AbsPath(path...).Do(ctx).Into(into)
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("cannot discover /%s: %w", strings.Join(path, "/"), err)
	}
	return nil
}

// PathOf returns where the API server serves a group version.
func PathOf(gv schema.GroupVersion) string {
	if gv.Group == "" {
		return path.Join("api", gv.Version)
	}
	return path.Join("apis", gv.Group, gv.Version)
}

package crdupgrade

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const pageSize = 250

type object = unstructured.Unstructured

// A LossError names fields of an object that a version has no place for.
type LossError struct {
	Kind, Name, Version string
	Paths               []string
}

func (e *LossError) Error() string {
	return fmt.Sprintf("%s %q would lose %s, which %s lacks", e.Kind, e.Name, strings.Join(e.Paths, ", "), e.Version)
}

// nothingLost checks the objects that are to be rewritten in target. Without a
// webhook, the API server converts by pruning.
func (m Migrator) nothingLost(ctx context.Context, crd *definition, target *version) error {
	for _, old := range crd.Status.StoredVersions {
		// What only an unserved version could show is out of reach already.
		if old == target.Name || !apihelpers.HasServedCRDVersion(crd, old) {
			continue
		}
		if err := m.Fits(ctx, crd, old, target); err != nil {
			return err
		}
	}
	return nil
}

// Fits returns a LossError unless target has a place for every field that a
// CRD's objects show in the named version.
func (m Migrator) Fits(ctx context.Context, crd *definition, through string, target *version) error {
	if target.Schema == nil || target.Schema.OpenAPIV3Schema == nil {
		return fmt.Errorf("version %s has no schema", target.Name)
	}
	internal := &apiextensions.JSONSchemaProps{}
	if err := extv1.Convert_v1_JSONSchemaProps_To_apiextensions_JSONSchemaProps(target.Schema.OpenAPIV3Schema, internal, nil); err != nil {
		return err
	}
	shape, err := structural.NewStructural(internal)
	if err != nil {
		return fmt.Errorf("version %s has an invalid schema: %w", target.Name, err)
	}
	return m.each(ctx, crd, through, func(o *object) error {
		for _, field := range m.Disposable {
			delete(o.Object, field)
		}
		if lost := pruning.PruneWithOptions(o.Object, shape, true, structural.UnknownFieldPathOptions{TrackUnknownFieldPaths: true}); len(lost) > 0 {
			return &LossError{Kind: o.GetKind(), Name: Name(o), Version: target.Name, Paths: slices.Sorted(slices.Values(lost))}
		}
		return nil
	})
}

// Name returns an object's name, after its namespace if it has one.
func Name(o client.Object) string { return path.Join(o.GetNamespace(), o.GetName()) }

// Readable returns a served version of a CRD, its storage version if that is
// one, or else "".
func Readable(crd *definition) string {
	if v := storage(&crd.Spec); v != nil && v.Served {
		return v.Name
	}
	if v := first(&crd.Spec, func(v version) bool { return v.Served }); v != nil {
		return v.Name
	}
	return ""
}

func (m Migrator) each(ctx context.Context, crd *definition, version string, visit func(*object) error) error {
	return Each(ctx, m.Client, crd, version, visit)
}

// Each visits a CRD's objects, and holds one page of them at a time.
func Each(ctx context.Context, from client.Reader, crd *definition, version string, visit func(*object) error) error {
	if !apihelpers.IsCRDConditionTrue(crd, extv1.Established) {
		return nil // It has never been possible to create one.
	}
	for next := ""; ; {
		page := &unstructured.UnstructuredList{}
		page.SetGroupVersionKind(schema.GroupVersionKind{Group: crd.Spec.Group, Version: version, Kind: crd.Spec.Names.Kind + "List"})
		err := from.List(ctx, page, client.Limit(pageSize), client.Continue(next))
		if status, ok := errors.AsType[*apierrors.StatusError](err); ok && apierrors.IsResourceExpired(err) && status.ErrStatus.Continue != "" {
			// The snapshot was compacted. Starting again might never end.
			next = status.ErrStatus.Continue
			continue
		}
		if err != nil {
			return fmt.Errorf("cannot list its objects as %s: %w", version, err)
		}
		for i := range page.Items {
			if err := visit(&page.Items[i]); err != nil {
				return err
			}
		}
		if next = page.GetContinue(); next == "" {
			return nil
		}
	}
}

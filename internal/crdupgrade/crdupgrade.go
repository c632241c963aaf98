// Package crdupgrade lets a CRD lose a version that objects are stored in,
// provided that they lose nothing.
package crdupgrade

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/initializer"
)

type (
	definition = extv1.CustomResourceDefinition
	version    = extv1.CustomResourceDefinitionVersion
)

// GVK is that of a CRD.
var GVK = extv1.SchemeGroupVersion.WithKind("CustomResourceDefinition")

// A Migrator moves stored objects. Its Client must be uncached.
type Migrator struct {
	Client    client.Client
	Discovery *discovery.DiscoveryClient
}

// Dropped returns the stored versions of a live CRD, which may be nil, that
// want lacks. Here and below, want is a CRD, an MRD or an XRD.
func Dropped(live, want *unstructured.Unstructured) []string {
	if live == nil {
		return nil
	}
	stored, _, _ := unstructured.NestedStringSlice(live.Object, "status", "storedVersions")
	field, _, _ := unstructured.NestedFieldNoCopy(want.Object, "spec", "versions")
	versions, _ := field.([]any)
	return slices.DeleteFunc(stored, func(name string) bool {
		return slices.ContainsFunc(versions, func(v any) bool { m, _ := v.(map[string]any); return m["name"] == name })
	})
}

// Prepare does what can be done while live is still served by its old provider,
// and changes no CRD's spec. If it succeeds, so should MakeRoom.
func (m Migrator) Prepare(ctx context.Context, live, want *unstructured.Unstructured) error {
	return m.run(ctx, live, want, false)
}

// MakeRoom leaves live in a state from which it can be updated to want.
func (m Migrator) MakeRoom(ctx context.Context, live, want *unstructured.Unstructured) error {
	return m.run(ctx, live, want, true)
}

func (m Migrator) run(ctx context.Context, live, want *unstructured.Unstructured, commit bool) error {
	dropped := Dropped(live, want)
	if len(dropped) == 0 {
		return nil
	}
	from, to := &definition{}, &definition{}
	convert := runtime.DefaultUnstructuredConverter.FromUnstructured
	err := errors.Join(convert(live.Object, from), convert(map[string]any{"spec": want.Object["spec"]}, to))
	if err == nil {
		err = m.move(ctx, from, to, dropped, commit)
	}
	if err != nil {
		return fmt.Errorf("cannot drop stored version %s of %s: %w", strings.Join(dropped, " and "), live.GetName(), err)
	}
	return nil
}

func (m Migrator) move(ctx context.Context, from, to *definition, dropped []string, commit bool) error {
	if current := storage(from); !slices.Contains(dropped, current.Name) {
		// The old provider's webhook, if it has one, knows both versions.
		if !converts(from) {
			if err := m.nothingLost(ctx, from, dropped, current); err != nil {
				return err
			}
		}
		return m.migrate(ctx, from)
	}

	const advice = "first install a release that has both versions and stores the new one"
	next := storage(to)
	switch {
	case next == nil: // An XRD, whose CRD is not ours to edit.
		return errors.New("it is the storage version; " + advice)
	case converts(from) || converts(to):
		err := m.each(ctx, from, storage(from).Name, func(*unstructured.Unstructured) error {
			return fmt.Errorf("objects are stored in it, and no webhook can be relied on to convert them to %s; %s", next.Name, advice)
		})
		if err != nil {
			return err
		}
	default:
		if err := m.nothingLost(ctx, from, dropped, next); err != nil {
			return err
		}
	}
	if !commit {
		return nil
	}
	return m.bridge(ctx, from, to, dropped)
}

// bridge serves the new versions beside the dropped ones while objects move.
func (m Migrator) bridge(ctx context.Context, crd, to *definition, dropped []string) error {
	versions := slices.Clone(to.Spec.Versions)
	for _, v := range crd.Spec.Versions {
		if slices.Contains(dropped, v.Name) {
			v.Storage = false
			versions = append(versions, v)
		}
	}
	crd.Spec.Versions = versions
	if err := m.Client.Update(ctx, crd); err != nil {
		return err
	}
	// Discovery takes a moment to list a new version.
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(100 * time.Millisecond) {
		if err := m.migrate(ctx, crd); !apierrors.IsNotFound(err) && !meta.IsNoMatchError(err) || time.Now().After(deadline) {
			return err
		}
	}
}

func (m Migrator) migrate(ctx context.Context, crd *definition) error {
	return (&initializer.Initializer{Client: m.Client, Discovery: m.Discovery, Log: ctrl.LoggerFrom(ctx)}).Migrate(ctx, crd)
}

// nothingLost checks that target's schema has a place for every field in use.
// Without a webhook, the API server converts by pruning the others.
func (m Migrator) nothingLost(ctx context.Context, crd *definition, dropped []string, target *version) error {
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
	for _, old := range dropped {
		if !apihelpers.HasServedCRDVersion(crd, old) {
			continue // What only it could show has been out of reach already.
		}
		err := m.each(ctx, crd, old, func(o *unstructured.Unstructured) error {
			if lost := pruning.PruneWithOptions(o.Object, shape, true, structural.UnknownFieldPathOptions{TrackUnknownFieldPaths: true}); len(lost) > 0 {
				return fmt.Errorf("%s %q would lose %s, which %s lacks", o.GetKind(), o.GetName(), strings.Join(lost, ", "), target.Name)
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (m Migrator) each(ctx context.Context, crd *definition, version string, visit func(*unstructured.Unstructured) error) error {
	for next := ""; ; {
		page := &unstructured.UnstructuredList{}
		page.SetGroupVersionKind(schema.GroupVersionKind{Group: crd.Spec.Group, Version: version, Kind: crd.Spec.Names.Kind + "List"})
		if err := m.Client.List(ctx, page, client.Limit(500), client.Continue(next)); err != nil {
			return fmt.Errorf("cannot list its objects: %w", err)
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

func storage(crd *definition) *version {
	if i := slices.IndexFunc(crd.Spec.Versions, func(v version) bool { return v.Storage }); i >= 0 {
		return &crd.Spec.Versions[i]
	}
	return nil
}

func converts(crd *definition) bool {
	return crd.Spec.Conversion != nil && crd.Spec.Conversion.Strategy == extv1.WebhookConverter
}

package harness

import (
	"fmt"
	"strings"
)

// XRSchema is the schema of the XRs that tests define, as a YAML flow mapping.
const XRSchema = `{type: object, properties: {
  spec: {type: object, properties: {
    count: {type: integer},
    value: {type: string},
    ref: {type: string}}},
  status: {type: object, properties: {
    value: {type: string},
    step: {type: integer},
    names: {type: array, items: {type: string}}}}}}`

// WidgetSchema is the schema of the kinds that tests compose. Its tags are an
// atomic list, and its keyedTags a list that merges by key.
const WidgetSchema = `{type: object, properties: {
  spec: {type: object, properties: {
    value: {type: string},
    other: {type: string},
    size: {type: integer, minimum: 0},
    tags: {type: array, items: {type: object, properties: {key: {type: string}, value: {type: string}}}},
    keyedTags: {type: array, x-kubernetes-list-type: map, x-kubernetes-list-map-keys: [key],
      items: {type: object, required: [key], properties: {key: {type: string}, value: {type: string}}}},
    manifest: {type: object, x-kubernetes-embedded-resource: true, x-kubernetes-preserve-unknown-fields: true},
    writeConnectionSecretToRef: {type: object, properties: {name: {type: string}}},
    free: {type: object, x-kubernetes-preserve-unknown-fields: true}}},
  status: {type: object, x-kubernetes-preserve-unknown-fields: true}}}`

// Scopes of XRDs and CRDs.
const (
	Namespaced    = "Namespaced"
	Cluster       = "Cluster"
	LegacyCluster = "LegacyCluster"
)

func (e *Env) clusterKind(apiVersion, kind string) Kind { return e.Kind(apiVersion, kind).In("") }

// CRDs returns the kind CustomResourceDefinition.
func (e *Env) CRDs() Kind {
	return e.clusterKind("apiextensions.k8s.io/v1", "CustomResourceDefinition")
}

// XRDs returns the kind CompositeResourceDefinition, in v1.
func (e *Env) XRDs() Kind {
	return e.clusterKind("apiextensions.crossplane.io/v1", "CompositeResourceDefinition")
}

// Compositions returns the kind Composition.
func (e *Env) Compositions() Kind {
	return e.clusterKind("apiextensions.crossplane.io/v1", "Composition")
}

// Revisions returns the kind CompositionRevision.
func (e *Env) Revisions() Kind {
	return e.clusterKind("apiextensions.crossplane.io/v1", "CompositionRevision")
}

// FunctionRevisions returns the kind FunctionRevision.
func (e *Env) FunctionRevisions() Kind {
	return e.clusterKind("pkg.crossplane.io/v1", "FunctionRevision")
}

// Secrets returns the kind Secret.
func (e *Env) Secrets() Kind { return e.Kind("v1", "Secret") }

// ConfigMaps returns the kind ConfigMap.
func (e *Env) ConfigMaps() Kind { return e.Kind("v1", "ConfigMap") }

// Own returns a kind in the test's API group, without defining it.
func (e *Env) Own(kind, scope string) Kind {
	if scope == Namespaced {
		return e.Kind(e.Group+"/v1", kind)
	}
	return e.clusterKind(e.Group+"/v1", kind)
}

// Temporary creates a cluster-scoped object that is deleted when the test ends.
func (k Kind) Temporary(name, format string, args ...any) {
	k.env.T.Helper()
	k.Create(name, format, args...)
	k.env.deleteLater(k, name)
}

// Install gives a kind a CRD with WidgetSchema, and returns the kind.
func (k Kind) Install() Kind {
	k.env.T.Helper()
	return k.InstallWith("versions: [{name: v1, served: true, storage: true, subresources: {status: {}}, schema: {openAPIV3Schema: " + WidgetSchema + "}}]")
}

// InstallWith gives a kind a CRD with the given fields of its spec, which are
// the inside of a YAML flow mapping.
func (k Kind) InstallWith(fields string) Kind {
	k.env.T.Helper()
	scope := Namespaced
	if k.Namespace == "" {
		scope = Cluster
	}
	k.env.CRDs().Temporary(k.CRDName(), "spec: {group: %s, scope: %s, names: {kind: %s, plural: %s}, %s}", k.Group(), scope, k.Kind, k.Plural, fields)
	k.env.CRDs().Await(k.CRDName(), Cond("Established", "True"))
	return k
}

// XRVersion returns one item of an XRD's versions.
func XRVersion(name string, referenceable bool, schema string) string {
	return fmt.Sprintf("{name: %s, served: true, referenceable: %t, schema: {openAPIV3Schema: %s}}", name, referenceable, schema)
}

// SubmitXRD creates an XRD in the test's group, and does not wait for it. A
// legacy one is written as v1, and the others as v2.
func (e *Env) SubmitXRD(kind, scope, schema string) Kind {
	e.T.Helper()
	xrs, xrds := e.Own(kind, scope), e.XRDs()
	if scope != LegacyCluster {
		xrds = xrds.Version("v2")
	}
	xrds.Temporary(xrs.CRDName(), "spec: {group: %s, scope: %s, names: {kind: %s, plural: %s}, versions: [%s]}",
		e.Group, scope, kind, xrs.Plural, XRVersion("v1", true, schema))
	e.xrKinds = append(e.xrKinds, xrs)
	return xrs
}

// XRD defines an XR kind with XRSchema, and returns it once it is established.
func (e *Env) XRD(kind, scope string) Kind {
	e.T.Helper()
	xrs := e.SubmitXRD(kind, scope, XRSchema)
	e.XRDs().Await(xrs.CRDName(), Cond("Established", "True", "WatchingCompositeResource"))
	return xrs
}

// SubmitComposition creates a Composition whose pipeline has the given steps,
// and does not wait for it. It returns the Composition's full name.
func (e *Env) SubmitComposition(suffix string, xrs Kind, steps ...string) string {
	e.T.Helper()
	e.Compositions().Temporary(e.Name(suffix), "spec: {compositeTypeRef: {apiVersion: %s, kind: %s}, mode: Pipeline, pipeline: [%s]}",
		xrs.APIVersion, xrs.Kind, strings.Join(steps, ", "))
	return e.Name(suffix)
}

// Composition is SubmitComposition, and waits until the Composition is usable.
func (e *Env) Composition(suffix string, xrs Kind, steps ...string) string {
	e.T.Helper()
	name := e.SubmitComposition(suffix, xrs, steps...)
	e.AwaitRevision(name, 1, Cond("ValidPipeline", "True"))
	return name
}

// RevisionsOf returns a Composition's revisions.
func (e *Env) RevisionsOf(composition string) []Object {
	e.T.Helper()
	return e.Revisions().List("crossplane.io/composition-name=" + composition)
}

// AwaitRevision waits for a Composition's revision of a number, and returns it.
func (e *Env) AwaitRevision(composition string, number int, checks ...Check) (rev Object) {
	e.T.Helper()
	e.Eventually(func() error {
		for _, rev = range e.RevisionsOf(composition) {
			if rev.Int("spec.revision") == number {
				return rev.Check(checks...)
			}
		}
		return fmt.Errorf("there is no revision %d of %s", number, composition)
	})
	return rev
}

package harness

import (
	"fmt"
	"strings"
)

// ClaimXRD defines a v1 XR kind that offers a claim, with any further fields of
// the XRD's spec, and returns both kinds once they are served.
func (e *Env) ClaimXRD(kind, claim, schema string, fields ...string) (xrs, claims Kind) {
	e.T.Helper()
	xrs, claims = e.Own(kind, LegacyCluster), e.Own(claim, Namespaced)
	e.XRDs().Temporary(xrs.CRDName(), "spec: {group: %s, names: {kind: %s, plural: %s}, claimNames: {kind: %s, plural: %s}, versions: [%s], %s}",
		e.Group, kind, xrs.Plural, claim, claims.Plural, XRVersion("v1", true, schema), strings.Join(fields, ", "))
	e.xrKinds = append(e.xrKinds, xrs)
	e.XRDs().Await(xrs.CRDName(), Cond("Established", "True"), Cond("Offered", "True", "WatchingCompositeResourceClaim"))
	return xrs, claims
}

// CompositionOf creates a Composition with the given fields of its spec, which
// are the inside of a YAML flow mapping. It returns the Composition's full name
// once it has a revision.
func (e *Env) CompositionOf(suffix string, xrs Kind, format string, args ...any) string {
	e.T.Helper()
	name := e.Name(suffix)
	e.Compositions().Temporary(name, "spec: {compositeTypeRef: {apiVersion: %s, kind: %s}, %s}", xrs.APIVersion, xrs.Kind, fmt.Sprintf(format, args...))
	e.AwaitRevision(name, 1)
	return name
}

// Base returns a template's base field, for an object of the kind with the
// given further fields.
func (k Kind) Base(format string, args ...any) string {
	return fmt.Sprintf("base: {apiVersion: %s, kind: %s, %s}", k.APIVersion, k.Kind, fmt.Sprintf(format, args...))
}

// Package v1 holds Composition and CompositionRevision with the fields of both
// Crossplane v1.20 and v2.5, so that writing one never drops a field that
// either release stored.
//
// Revision hashes are taken over these types' JSON form: changing a tag, or
// whether a field is a pointer, changes the names of revisions.
//
// +kubebuilder:object:generate=true
// +groupName=apiextensions.crossplane.io
// +versionName=v1
package v1

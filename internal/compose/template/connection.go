package template

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/crossplane/crossplane-runtime/v2/pkg/fieldpath"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

const (
	fromValue     = "FromValue"
	fromSecretKey = "FromConnectionSecretKey"
	fromFieldPath = "FromFieldPath"
)

// ReadsSecret reports whether ConnectionDetails uses the composed resource's
// connection Secret.
func (t *Template) ReadsSecret() bool {
	return slices.ContainsFunc(t.details, func(d v1.ConnectionDetail) bool { return detailType(d) == fromSecretKey })
}

// ConnectionDetails returns what the template adds to the XR's connection
// details. secret is the data of the composed resource's connection Secret, if
// it has one. A source that is absent is left out.
func (t *Template) ConnectionDetails(composed *unstructured.Unstructured, secret map[string][]byte) (map[string][]byte, error) {
	if t.invalid != nil {
		return nil, t.invalid
	}
	out := map[string][]byte{}
	for i, d := range t.details {
		if err := addDetail(out, d, composed, secret); err != nil {
			return nil, t.wrap(fmt.Errorf("connectionDetails[%d]: %w", i, err))
		}
	}
	return out, nil
}

func detailType(d v1.ConnectionDetail) string {
	switch {
	case d.Type != nil:
		return *d.Type
	case d.Value != nil:
		return fromValue
	case d.FromConnectionSecretKey == nil && d.FromFieldPath != nil:
		return fromFieldPath
	}
	return fromSecretKey
}

func addDetail(out map[string][]byte, d v1.ConnectionDetail, composed *unstructured.Unstructured, secret map[string][]byte) error {
	var value []byte
	var found bool
	typ, name := detailType(d), valueOf(d.Name)
	switch typ {
	case fromValue:
		if d.Value == nil {
			return missing("value", typ)
		}
		value, found = []byte(*d.Value), true
	case fromSecretKey:
		if d.FromConnectionSecretKey == nil {
			return missing("fromConnectionSecretKey", typ)
		}
		name = cmp.Or(name, *d.FromConnectionSecretKey)
		value, found = secret[*d.FromConnectionSecretKey]
	case fromFieldPath:
		if d.FromFieldPath == nil {
			return missing("fromFieldPath", typ)
		}
		field, err := fieldpath.Pave(composed.Object).GetValue(*d.FromFieldPath)
		if err == nil {
			value, err = bytesOf(field)
		}
		found = err == nil
	default:
		return unknown("type", typ)
	}
	if name == "" {
		return missing("name", typ)
	}
	if found {
		out[name] = bytes.Clone(value)
	}
	return nil
}

package xfn

import (
	"bytes"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/structpb"
)

// Seal returns a Struct that is sent just as structpb.NewStruct's would be, but
// that shows no fields until it has been decoded. It holds their encoding, which
// saves building a second tree of the object and walking that for each step.
func Seal(object map[string]any) (*structpb.Struct, error) {
	e := newEncoder()
	defer encoders.Put(e)
	if entries(e, 1, object, (*encoder).plain); e.err != nil {
		return nil, e.err
	}
	s := &structpb.Struct{}
	s.ProtoReflect().SetUnknown(bytes.Clone(e.buf))
	return s, nil
}

// plain writes what JSON decodes to as a Value.
func (e *encoder) plain(field protowire.Number, v any) {
	switch v := v.(type) {
	case string:
		e.nested(field, func() { e.text(3, v) })
	case map[string]any:
		e.nested(field, func() { e.nested(5, func() { entries(e, 1, v, (*encoder).plain) }) })
	case []any:
		e.nested(field, func() { e.list(len(v), func(i int) { e.plain(1, v[i]) }) })
	default:
		scalar, err := structpb.NewValue(v)
		if e.value(field, scalar); err != nil {
			e.err = err
		}
	}
}

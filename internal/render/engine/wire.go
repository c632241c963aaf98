package engine

import (
	"encoding/json"
	"errors"
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	utiljson "k8s.io/apimachinery/pkg/util/json"
)

// Field numbers of the package crossplane.render.v1alpha1. Every field that is
// used here is a string or a message, so generated code would add little.
const (
	// RenderRequest and RenderResponse. All but the first are one oneof.
	fieldMeta           = 1
	fieldComposite      = 2
	fieldOperation      = 3
	fieldCronOperation  = 4
	fieldWatchOperation = 5

	// CompositeInput. All but the functions are of type google.protobuf.Struct.
	inXR          = 1
	inComposition = 2
	inFunctions   = 3
	inObserved    = 4
	inRequired    = 5
	inCredentials = 6
	inSchemas     = 7
	inXRD         = 8

	// FunctionInput.
	functionName    = 1
	functionAddress = 2

	// CompositeOutput. All but the events are of type google.protobuf.Struct.
	outXR       = 1
	outComposed = 2
	outDeleted  = 3
	outEvents   = 4
	outRequired = 5
	outSchemas  = 6

	// Event.
	eventType    = 1
	eventReason  = 2
	eventMessage = 3
)

// A message holds the values of each length-delimited field.
type message map[protowire.Number][][]byte

// parse skips fields of other types, which a later version may add.
func parse(data []byte) (message, error) {
	m := message{}
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			return nil, protowire.ParseError(size)
		}
		if kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(data)
			value, _ := protowire.ConsumeBytes(data[tag:])
			m[number] = append(m[number], value)
		}
		data = data[size:]
	}
	return m, nil
}

func (m message) text(field protowire.Number) string {
	if values := m[field]; len(values) > 0 {
		return string(values[len(values)-1])
	}
	return ""
}

func (m message) messages(field protowire.Number) ([]message, error) {
	all := make([]message, len(m[field]))
	for i, data := range m[field] {
		var err error
		if all[i], err = parse(data); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// objects decodes Structs by way of JSON, which makes whole numbers integers.
func (m message) objects(field protowire.Number) ([]map[string]any, error) {
	all := make([]map[string]any, len(m[field]))
	for i, data := range m[field] {
		s := &structpb.Struct{}
		if err := proto.Unmarshal(data, s); err != nil {
			return nil, err
		}
		text, err := json.Marshal(s.AsMap())
		if err == nil {
			err = utiljson.Unmarshal(text, &all[i])
		}
		if err != nil {
			return nil, err
		}
	}
	return all, nil
}

// A builder writes a message, and remembers what went wrong.
type builder struct {
	data []byte
	err  error
}

func (b *builder) bytes(field protowire.Number, value []byte) *builder {
	b.data = protowire.AppendBytes(protowire.AppendTag(b.data, field, protowire.BytesType), value)
	return b
}

func (b *builder) text(field protowire.Number, value string) *builder {
	return b.bytes(field, []byte(value))
}

func (b *builder) object(field protowire.Number, object map[string]any) {
	s, err := structpb.NewStruct(object)
	var data []byte
	if err == nil {
		data, err = proto.MarshalOptions{Deterministic: true}.Marshal(s)
	}
	if err != nil {
		b.err = errors.Join(b.err, fmt.Errorf("cannot encode a %v: %w", object["kind"], err))
	}
	b.bytes(field, data)
}

// envelope returns a RenderRequest or a RenderResponse around a composite's part.
func (b *builder) envelope() ([]byte, error) {
	return new(builder).bytes(fieldMeta, nil).bytes(fieldComposite, b.data).data, b.err
}

// open is the reverse of envelope.
func open(data []byte) (message, error) {
	outer, err := parse(data)
	if err != nil {
		return nil, fmt.Errorf("it is not binary protobuf: %w", err)
	}
	if len(outer[fieldOperation])+len(outer[fieldCronOperation])+len(outer[fieldWatchOperation]) > 0 {
		return nil, errors.New("it is for an Operation, and Stillplane cannot render those yet")
	}
	if len(outer[fieldComposite]) == 0 {
		return nil, errors.New("its composite field is not set")
	}
	return parse([]byte(outer.text(fieldComposite)))
}

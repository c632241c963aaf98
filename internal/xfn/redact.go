package xfn

import (
	"fmt"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/structpb"
	corev1 "k8s.io/api/core/v1"
)

const redacted = "**REDACTED**"

// redactedJSON encodes a request or a response with the keys, but not the
// values, of its credentials, connection details and Secrets. It looks
// everywhere, since a Secret can be in the context or inside another object.
func redactedJSON(message proto.Message) ([]byte, error) {
	message = proto.Clone(message)
	err := protorange.Range(message.ProtoReflect(), func(path protopath.Values) error {
		m, ok := path.Index(-1).Value.Interface().(protoreflect.Message)
		if !ok {
			return nil
		}
		switch m := m.Interface().(type) {
		case *fnv1.CredentialData:
			redactValues(m.GetData())
		case *fnv1.Resource:
			redactValues(m.GetConnectionDetails())
		case *structpb.Struct:
			redactSecret(m.GetFields())
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("cannot redact the message: %w", err)
	}
	return protojson.Marshal(message)
}

func redactValues(values map[string][]byte) {
	for key := range values {
		values[key] = []byte(redacted)
	}
}

func redactSecret(object map[string]*structpb.Value) {
	if object["apiVersion"].GetStringValue() != "v1" || object["kind"].GetStringValue() != "Secret" {
		return
	}
	for _, field := range []string{"data", "stringData"} {
		values := object[field].GetStructValue().GetFields()
		for key := range values {
			values[key] = structpb.NewStringValue(redacted)
		}
	}
	// kubectl keeps a copy of the whole Secret there.
	annotations := object["metadata"].GetStructValue().GetFields()["annotations"].GetStructValue().GetFields()
	if annotations[corev1.LastAppliedConfigAnnotation] != nil {
		annotations[corev1.LastAppliedConfigAnnotation] = structpb.NewStringValue(redacted)
	}
}

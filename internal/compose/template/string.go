package template

import (
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"hash/adler32"
	"regexp"
	"strings"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

func compileString(s v1.StringTransform) (transform, error) {
	switch typ := cmp.Or(s.Type, "Format"); typ {
	case "Format":
		if s.Format == nil {
			return nil, missing("string.fmt", typ)
		}
		return func(in any) (any, error) { return fmt.Sprintf(*s.Format, in), nil }, nil
	case "TrimPrefix", "TrimSuffix":
		if s.Trim == nil {
			return nil, missing("string.trim", typ)
		}
		trim := strings.TrimPrefix
		if typ == "TrimSuffix" {
			trim = strings.TrimSuffix
		}
		return onText(func(text string) string { return trim(text, *s.Trim) }), nil
	case "Regexp":
		return compileRegexp(valueOf(s.Regexp))
	case "Join":
		if s.Join == nil {
			return nil, missing("string.join", typ)
		}
		return func(in any) (any, error) { return join(in, s.Join.Separator) }, nil
	case "Convert":
		if s.Convert == nil {
			return nil, missing("string.convert", typ)
		}
		if t := stringConversions[*s.Convert]; t != nil {
			return t, nil
		}
		return nil, unknown("string.convert", *s.Convert)
	}
	return nil, unknown("string.type", s.Type)
}

func compileRegexp(r v1.StringRegexp) (transform, error) {
	if r.Match == "" {
		return nil, missing("string.regexp.match", "Regexp")
	}
	re, err := regexp.Compile(r.Match)
	if err != nil {
		return nil, fmt.Errorf("string.regexp.match: %w", err)
	}
	group := valueOf(r.Group)
	return func(in any) (any, error) {
		if group < 0 || group > re.NumSubexp() {
			return nil, fmt.Errorf("regexp %q has no group %d", re, group)
		}
		groups := re.FindStringSubmatch(fmt.Sprint(in))
		if groups == nil {
			return nil, fmt.Errorf("the input does not match regexp %q", re)
		}
		return groups[group], nil
	}, nil
}

func join(in any, separator string) (any, error) {
	elements, ok := in.([]any)
	if !ok {
		return nil, wrongInput(in, "an array")
	}
	texts := make([]string, len(elements))
	for i, e := range elements {
		texts[i] = fmt.Sprint(e)
	}
	return strings.Join(texts, separator), nil
}

var stringConversions = map[string]transform{
	"ToUpper":  onText(strings.ToUpper),
	"ToLower":  onText(strings.ToLower),
	"ToBase64": onText(func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }),
	"FromBase64": func(in any) (any, error) {
		data, err := base64.StdEncoding.DecodeString(fmt.Sprint(in))
		if err != nil {
			return nil, errors.New("the input is not base64 in the standard alphabet")
		}
		return string(data), nil
	},
	"ToJson": func(in any) (any, error) {
		data, err := json.Marshal(in)
		return string(data), err
	},
	"ToSha1":    digest("%x", sha1.Sum),
	"ToSha256":  digest("%x", sha256.Sum256),
	"ToSha512":  digest("%x", sha512.Sum512),
	"ToAdler32": digest("%d", adler32.Checksum),
}

func onText(change func(string) string) transform {
	return func(in any) (any, error) { return change(fmt.Sprint(in)), nil }
}

func digest[Sum any](format string, sum func([]byte) Sum) transform {
	return func(in any) (any, error) {
		data, err := bytesOf(in)
		return fmt.Sprintf(format, sum(data)), err
	}
}

// bytesOf returns a string as it is, and any other value as JSON.
func bytesOf(value any) ([]byte, error) {
	if s, ok := value.(string); ok {
		return []byte(s), nil
	}
	return json.Marshal(value)
}

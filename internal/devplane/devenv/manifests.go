package devenv

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

// notesFile, in a directory of manifests, is printed once they are applied.
const notesFile = "NOTES.txt"

type input struct {
	manifests []manifest
	notes     []string
}

// A manifest is an object and the file that it came from.
type manifest struct {
	*unstructured.Unstructured
	file string
}

func (m manifest) String() string { return m.GetKind() + "/" + m.GetName() }

// readInput reads files, and the manifests directly inside directories.
func readInput(paths []string) (input, error) {
	var in input
	for _, path := range paths {
		files, notes, err := expand(path)
		if err != nil {
			return input{}, fmt.Errorf("cannot read manifests: %w", err)
		}
		if notes != "" {
			in.notes = append(in.notes, notes)
		}
		before := len(in.manifests)
		for _, file := range files {
			text, err := readText(file)
			if err != nil {
				return input{}, fmt.Errorf("cannot read manifests: %w", err)
			}
			objects, err := parse(text)
			if err != nil {
				return input{}, fmt.Errorf("%s: %w", file, err)
			}
			for _, o := range objects {
				in.manifests = append(in.manifests, manifest{Unstructured: o, file: file})
			}
		}
		if len(in.manifests) == before {
			return input{}, fmt.Errorf("%s has no manifests", path)
		}
	}
	return in, nil
}

func expand(path string) (files []string, notes string, err error) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, "", err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, "", err
	}
	for _, entry := range entries {
		name := entry.Name()
		// Editors and macOS leave hidden files with the same extension.
		if !entry.IsDir() && name[0] != '.' && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name))) {
			files = append(files, filepath.Join(path, name))
		}
	}
	text, err := readText(filepath.Join(path, notesFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, "", err
	}
	return files, strings.TrimSpace(string(text)), nil
}

// readText honours a byte order mark, since PowerShell redirects to UTF-16.
func readText(path string) ([]byte, error) {
	raw, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	// YAML allows a lone CR, but documents are split only at LF.
	return []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text))), nil
}

func parse(text []byte) ([]*unstructured.Unstructured, error) {
	var objects []*unstructured.Unstructured
	next := documents(text)
	for n := 1; ; n++ {
		doc, err := next()
		if errors.Is(err, io.EOF) {
			return objects, nil
		}
		if err == nil {
			objects, err = appendDocument(objects, doc)
		}
		if err != nil {
			return nil, fmt.Errorf("document %d: %w", n, err)
		}
	}
}

// documents returns a function that yields each document in turn, then io.EOF.
func documents(text []byte) func() ([]byte, error) {
	var first json.RawMessage
	if json.NewDecoder(bytes.NewReader(text)).Decode(&first) != nil || bytes.Contains(text, []byte("\n---")) {
		return utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(text))).Read
	}
	// The YAML parser would take the first of several JSON values and drop the rest.
	values := json.NewDecoder(bytes.NewReader(text))
	return func() ([]byte, error) {
		var doc json.RawMessage
		err := values.Decode(&doc)
		return doc, err
	}
}

func appendDocument(objects []*unstructured.Unstructured, doc []byte) ([]*unstructured.Unstructured, error) {
	// Strictness makes a forgotten "---" an error instead of a lost object.
	data, err := yaml.YAMLToJSONStrict(doc)
	if err != nil {
		return nil, err
	}
	u := &unstructured.Unstructured{}
	if err := utiljson.Unmarshal(data, &u.Object); err != nil {
		return nil, errors.New("not an object with apiVersion, kind and metadata")
	}
	if u.Object == nil {
		return objects, nil
	}
	add := func(o runtime.Object) error {
		u := o.(*unstructured.Unstructured)
		if u.GetAPIVersion() == "" || u.GetKind() == "" || u.GetName() == "" {
			return errors.New("apiVersion, kind and metadata.name must each be a non-empty string")
		}
		objects = append(objects, u)
		return nil
	}
	if u.GetKind() == "List" {
		err = u.EachListItem(add)
	} else {
		err = add(u)
	}
	return objects, err
}

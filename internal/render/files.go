package render

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	"google.golang.org/protobuf/types/known/structpb"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"

	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/render/manifest"
	"github.com/stillplane/stillplane/internal/render/runtimes"
)

// Files are where a render's inputs are. Only XR and Composition must be set.
type Files struct {
	XR, Composition, XRD, Functions string
	Observed, Required, Credentials []string
	Schemas                         string

	// ContextFiles and ContextValues are by context key. A value beats a file.
	ContextFiles, ContextValues map[string]string

	// Annotations are set on every Function.
	Annotations map[string]string

	// StrictReadiness is the composer's.
	StrictReadiness bool
}

// Load returns the request, and the functions that its pipeline calls.
func (f Files) Load() (*Request, []runtimes.Function, error) {
	in, err := f.read()
	if err != nil {
		return nil, nil, err
	}
	r, err := NewRequest(in)
	if err != nil {
		return nil, nil, err
	}
	for _, check := range []func() error{r.applyDefaults, r.checkSelector, r.checkCredentials} {
		if err := check(); err != nil {
			return nil, nil, err
		}
	}
	functions, err := f.functions(r)
	return r, functions, err
}

func (f Files) read() (in Inputs, err error) {
	if in.XR, err = readOne(f.XR, "composite resource"); err != nil {
		return in, err
	}
	if in.Composition, err = readOne(f.Composition, "Composition"); err != nil {
		return in, err
	}
	if f.XRD != "" {
		if in.XRD, err = readOne(f.XRD, "XRD"); err != nil {
			return in, err
		}
	}
	if in.Observed, err = manifest.Read(f.Observed...); err != nil {
		return in, err
	}
	if in.Required, err = manifest.Read(f.Required...); err != nil {
		return in, err
	}
	if in.Credentials, err = manifest.Read(f.Credentials...); err != nil {
		return in, err
	}
	if in.Schemas, err = readSchemas(f.Schemas); err != nil {
		return in, err
	}
	in.StrictReadiness = f.StrictReadiness
	in.Context, err = f.context()
	return in, err
}

func readOne(path, what string) (*manifest.Object, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s: this is a directory; give the file that holds the %s (%s)", path, what, argumentOrder)
	}
	objects, err := manifest.Read(path)
	switch {
	case err != nil:
		return nil, err
	case len(objects) == 0:
		return nil, fmt.Errorf("%s: the file holds no object; give the file that holds the %s", path, what)
	case len(objects) > 1:
		return nil, objects[1].Errorf(nil, "%s follows %s; give a file that holds the %s alone (%s)", objects[1], objects[0], what, argumentOrder)
	}
	return objects[0], nil
}

func readSchemas(dir string) ([]*manifest.Object, error) {
	if dir == "" {
		return nil, nil
	}
	var paths []string
	// The trailing separator makes the walk enter a link to a directory.
	err := filepath.WalkDir(dir+string(filepath.Separator), func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() && !manifest.Hidden(e.Name()) && strings.EqualFold(filepath.Ext(path), ".json") {
			paths = append(paths, path)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("cannot read the directory of schemas: %w", err)
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("%s: the directory has no .json file; save OpenAPI v3 documents in it, as from kubectl get --raw /openapi/v3/apis/GROUP/VERSION", dir)
	}
	return manifest.Read(paths...)
}

func (f Files) context() (*structpb.Struct, error) {
	if len(f.ContextFiles)+len(f.ContextValues) == 0 {
		return nil, nil
	}
	fields := map[string]any{}
	var err error
	for _, key := range slices.Sorted(maps.Keys(f.ContextFiles)) {
		if fields[key], err = manifest.ReadValue(f.ContextFiles[key]); err != nil {
			return nil, err
		}
	}
	for _, key := range slices.Sorted(maps.Keys(f.ContextValues)) {
		if fields[key], err = manifest.ParseValue("--context-values "+key, []byte(f.ContextValues[key])); err != nil {
			return nil, err
		}
	}
	context, err := structpb.NewStruct(fields)
	if err != nil {
		return nil, fmt.Errorf("the context is invalid: %w", err)
	}
	return context, nil
}

func (r *Request) checkSelector() error {
	path := r.layout.Path("compositionSelector", "matchLabels")
	field, _, _ := unstructured.NestedFieldNoCopy(r.XR.Object, path...)
	selector, _ := field.(map[string]any)
	for _, key := range slices.Sorted(maps.Keys(selector)) {
		want, isString := selector[key].(string)
		if !isString {
			return r.XR.Errorf(append(path, key), "the value of the label %q is not a string; put it in quotes", key)
		}
		if got, ok := r.composition.Labels[key]; !ok || got != want {
			return r.XR.Errorf(append(path, key), "the XR selects Compositions labelled %s=%s, and the one at %s is not; change the selector or the label",
				key, want, r.Composition.Position("metadata", "labels", key))
		}
	}
	return nil
}

// checkCredentials finds a missing Secret before any function is started.
func (r *Request) checkCredentials() error {
	secrets := slices.Concat(r.Credentials, r.Required, r.Observed)
	for i, step := range r.revision.Pipeline {
		for j, c := range step.Credentials {
			if c.Source != xpv1.FunctionCredentialsSourceSecret || ptr.Deref(c.ResolvePolicy, "") == xpv1.CredentialResolvePolicyOptional {
				continue
			}
			want := compose.Ref{APIVersion: "v1", Kind: "Secret", Namespace: c.SecretRef.Namespace, Name: c.SecretRef.Name}
			if !slices.ContainsFunc(secrets, func(o *manifest.Object) bool { return compose.RefTo(o.Unstructured) == want }) {
				return r.Composition.Errorf(stepPath(i, "credentials", strconv.Itoa(j), "secretRef"),
					"step %q needs the Secret %q in namespace %q; give one with that name and namespace in --function-credentials", step.Step, want.Name, want.Namespace)
			}
		}
	}
	return nil
}

func (f Files) functions(r *Request) ([]runtimes.Function, error) {
	listed, err := f.listed()
	if err != nil {
		return nil, err
	}
	called := map[string]runtimes.Function{}
	for i, step := range r.revision.Pipeline {
		name, path := compose.FunctionOf(step), stepPath(i, "functionRef", "name")
		fn, ok := listed[name]
		switch {
		case f.Functions == "":
			return nil, r.Composition.Errorf(path, "step %q calls function %q, but no Functions were given, and projects are not supported; %s", step.Step, name, argumentOrder)
		case !ok:
			return nil, r.Composition.Errorf(path, "step %q calls the unknown function %q; add it to %s, which lists %q", step.Step, name, f.Functions, slices.Sorted(maps.Keys(listed)))
		}
		called[name] = fn
	}
	return slices.SortedFunc(maps.Values(called), func(a, b runtimes.Function) int { return strings.Compare(a.Name, b.Name) }), nil
}

func (f Files) listed() (map[string]runtimes.Function, error) {
	if f.Functions == "" {
		return nil, nil
	}
	objects, err := manifest.Read(f.Functions)
	if err != nil {
		return nil, err
	}
	listed := make(map[string]runtimes.Function, len(objects))
	for _, o := range objects {
		fn, err := f.function(o)
		if err != nil {
			return nil, err
		}
		if other, taken := listed[fn.Name]; taken {
			return nil, o.Errorf(at("metadata", "name"), "%s is also at %s; keep one", o, other.Origin)
		}
		listed[fn.Name] = fn
	}
	return listed, nil
}

func (f Files) function(o *manifest.Object) (fn runtimes.Function, err error) {
	if version := o.GroupVersionKind().Version; !isKind(o, "pkg.crossplane.io", "Function") || version != "v1" && version != "v1beta1" {
		return fn, o.Errorf(at("kind"), "%s is not a Function of pkg.crossplane.io, v1 or v1beta1; list only those here (%s)", o, argumentOrder)
	}
	var body struct {
		Spec struct {
			Package string `json:"package"`
		} `json:"spec"`
	}
	if err := errors.Join(o.Require("metadata.name"), o.Decode(&body)); err != nil {
		return fn, err
	}
	annotations := map[string]string{}
	maps.Copy(annotations, o.GetAnnotations())
	maps.Copy(annotations, f.Annotations)
	fn, err = runtimes.Configure(o.GetName(), body.Spec.Package, annotations)
	if bad, ok := errors.AsType[*runtimes.AnnotationError](err); ok {
		if _, fromFlag := f.Annotations[bad.Key]; fromFlag {
			return fn, fmt.Errorf("--function-annotations: %w", err)
		}
		return fn, o.Errorf(at("metadata", "annotations", bad.Key), "%w", err)
	}
	fn.Origin = o.Position("metadata", "name")
	return fn, err
}

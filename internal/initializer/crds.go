package initializer

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Annotations that say which release wrote a CRD, and what it wrote. Crossplane
// keeps them when it patches the CRD, so the release alone could be out of date.
const (
	annotationRelease = "crossplane.io/stillplane-release"
	annotationDigest  = "crossplane.io/stillplane-spec-digest"
)

type definition = extv1.CustomResourceDefinition

func readCRDs(dir fs.FS) ([]*definition, error) {
	entries, err := fs.ReadDir(dir, ".")
	if err != nil {
		return nil, fmt.Errorf("cannot read the CRD directory: %w", err)
	}
	var crds []*definition
	for _, e := range entries {
		if ext := path.Ext(e.Name()); ext != ".yaml" && ext != ".yml" {
			continue
		}
		found, err := readCRDFile(dir, e.Name())
		if err != nil {
			return nil, fmt.Errorf("cannot read CRDs from %s: %w", e.Name(), err)
		}
		crds = append(crds, found...)
	}
	if len(crds) == 0 {
		return nil, errors.New("the CRD directory has no CRDs in YAML files")
	}
	return crds, nil
}

func readCRDFile(dir fs.FS, name string) ([]*definition, error) {
	data, err := fs.ReadFile(dir, name)
	if err != nil {
		return nil, err
	}
	var crds []*definition
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(data)); ; {
		var crd *definition
		switch err := decoder.Decode(&crd); {
		case errors.Is(err, io.EOF):
			return crds, nil
		case err != nil:
			return nil, err
		case crd == nil: // An empty document.
		case crd.GroupVersionKind() != extv1.SchemeGroupVersion.WithKind("CustomResourceDefinition"):
			return nil, fmt.Errorf("%s %s is not a v1 CustomResourceDefinition", crd.APIVersion, crd.Kind)
		default:
			// With the server's defaults, it can be compared to a stored one.
			extv1.SetObjectDefaults_CustomResourceDefinition(crd)
			crd.Status = extv1.CustomResourceDefinitionStatus{}
			crds = append(crds, crd)
		}
	}
}

// installCRD takes a CRD towards want. Each call starts from what the cluster
// holds, so it can be interrupted at any point.
func (i *Initializer) installCRD(ctx context.Context, want *definition) error {
	live := &definition{}
	err := i.Client.Get(ctx, client.ObjectKeyFromObject(want), live)
	switch {
	case apierrors.IsNotFound(err):
		live.Name = want.Name
		i.revise(live, want)
		if err := i.Client.Create(ctx, live); err != nil {
			return err
		}
		return established(live)
	case err != nil:
		return err
	case i.fromNewerRelease(live):
		i.Log.Info("Keeping the CRD of a newer release", "crd", live.Name, "release", live.Annotations[annotationRelease])
		return established(live)
	}

	if err := i.updateCRD(ctx, live, want); err != nil {
		return err
	}
	if err := established(live); err != nil {
		return err
	}
	if err := i.migrate(ctx, live); err != nil {
		return err
	}
	// Versions that only stored objects were keeping can now go.
	return i.updateCRD(ctx, live, want)
}

func (i *Initializer) updateCRD(ctx context.Context, live, want *definition) error {
	before := live.DeepCopy()
	i.revise(live, want)
	if equality.Semantic.DeepEqual(before, live) {
		return nil
	}
	i.Log.V(1).Info("Updating CRD", "crd", live.Name)
	return i.Client.Update(ctx, live)
}

// revise gives live the spec of want, plus any version that objects may still be
// stored in. Others' labels and annotations stay.
func (i *Initializer) revise(live, want *definition) {
	spec := want.Spec.DeepCopy()
	for _, v := range live.Spec.Versions {
		if slices.Contains(live.Status.StoredVersions, v.Name) &&
			!slices.ContainsFunc(spec.Versions, func(w extv1.CustomResourceDefinitionVersion) bool { return w.Name == v.Name }) {
			v.Storage = false
			spec.Versions = append(spec.Versions, v)
		}
	}
	live.Spec = *spec

	for key, value := range want.Labels {
		metav1.SetMetaDataLabel(&live.ObjectMeta, key, value)
	}
	metav1.SetMetaDataAnnotation(&live.ObjectMeta, annotationRelease, i.Release)
	metav1.SetMetaDataAnnotation(&live.ObjectMeta, annotationDigest, digest(spec))
	maps.Copy(live.Annotations, want.Annotations)
}

func (i *Initializer) fromNewerRelease(live *definition) bool {
	theirs, err := version.ParseSemantic(live.Annotations[annotationRelease])
	if err != nil {
		return false
	}
	ours, err := version.ParseSemantic(i.Release)
	return err == nil && ours.LessThan(theirs) && live.Annotations[annotationDigest] == digest(&live.Spec)
}

func digest(spec *extv1.CustomResourceDefinitionSpec) string {
	data, _ := json.Marshal(spec) // It was decoded from JSON.
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
}

func established(crd *definition) error {
	if crd.DeletionTimestamp != nil {
		return fmt.Errorf("%w for its deletion to end", errNotYet)
	}
	if apihelpers.IsCRDConditionTrue(crd, extv1.Established) {
		return nil
	}
	if c := apihelpers.FindCRDCondition(crd, extv1.NamesAccepted); c != nil && c.Status == extv1.ConditionFalse {
		return fmt.Errorf("%w for its names to be accepted: %s", errNotYet, c.Message)
	}
	return fmt.Errorf("%w for it to be established", errNotYet)
}

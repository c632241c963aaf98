package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
)

type schema = extv1.JSONSchemaProps

// amend makes the generated CRDs the union of Crossplane v1.20's and v2.5's.
func amend(crds crdSet) error {
	const (
		api = ".apiextensions.crossplane.io"
		pkg = ".pkg.crossplane.io"
		pod = "spec.deploymentTemplate.spec.template.spec"
	)
	var errs []error
	edit := func(path string, change func(*schema), names ...string) {
		for _, name := range names {
			for _, v := range crds[name].Spec.Versions {
				if !editAt(v.Schema.OpenAPIV3Schema, strings.Split(path, "."), change) {
					errs = append(errs, fmt.Errorf("%s %s has no field %s", name, v.Name, path))
				}
			}
		}
	}
	compositions := []string{"compositions" + api, "compositionrevisions" + api}

	// Fields that v2 removed, which would otherwise be pruned.
	edit("spec", addField("controllerConfigRef", nameReference()),
		"providers"+pkg, "providerrevisions"+pkg, "functions"+pkg, "functionrevisions"+pkg)
	edit("status", addField("permissionRequests", policyRules()),
		"providerrevisions"+pkg, "functionrevisions"+pkg, "configurationrevisions"+pkg)

	// A pod field that v2.4 stores and Kubernetes has since removed.
	edit(pod, addField("workloadRef", schema{Type: "object", XPreserveUnknownFields: new(true)}), "deploymentruntimeconfigs"+pkg)

	// Rules that v2 added and that reject what is valid in v1.20: a package
	// without a registry, and None as a source or a strategy.
	edit("spec.package", func(s *schema) { s.XValidations = nil }, "providers"+pkg, "functions"+pkg, "configurations"+pkg)
	edit("spec.pipeline.credentials", setRule("self.source != 'Secret' || has(self.secretRef)"), compositions...)
	edit("spec.conversion", setRule("self.strategy != 'Webhook' || has(self.webhook)"), "compositeresourcedefinitions"+api)

	// A default here would change the hash of Compositions stored before v2.5.
	edit("spec.pipeline.credentials.resolvePolicy", func(s *schema) { s.Default = nil }, compositions...)

	// Generated as a bare object, it would lose all that it holds.
	text := schema{Type: "object", AdditionalProperties: &extv1.JSONSchemaPropsOrBool{Allows: true, Schema: &schema{Type: "string"}}}
	edit("spec.operationTemplate.metadata", func(s *schema) { s.Properties = map[string]schema{"labels": text, "annotations": text} },
		"cronoperations.ops.crossplane.io", "watchoperations.ops.crossplane.io")

	for path, rules := range templateRules() {
		edit(path, func(s *schema) { s.XValidations = append(s.XValidations, rules...) }, "compositions"+api)
	}

	// Older API servers refuse a map list whose key is optional.
	edit(pod+".hostAliases", func(s *schema) { s.Required = []string{"ip"} }, "deploymentruntimeconfigs"+pkg)
	edit(pod+".imagePullSecrets", func(s *schema) { s.Required = []string{"name"} }, "deploymentruntimeconfigs"+pkg)

	// Versions that v1.20 serves, with the same schema as their successors.
	alsoServe(crds["compositionrevisions"+api], "v1beta1")
	alsoServe(crds["environmentconfigs"+api], "v1alpha1")

	return errors.Join(errs...)
}

// editAt changes the schema at path, where a list stands for its items, and
// reports whether there is one.
func editAt(s *schema, path []string, change func(*schema)) bool {
	if s.Items != nil {
		return editAt(s.Items.Schema, path, change)
	}
	if len(path) == 0 {
		change(s)
		return true
	}
	property, ok := s.Properties[path[0]]
	if !ok || !editAt(&property, path[1:], change) {
		return false
	}
	s.Properties[path[0]] = property
	return true
}

func addField(name string, field schema) func(*schema) {
	return func(s *schema) { s.Properties[name] = field }
}

// setRule replaces the expression of a field's rule, in the versions that have
// one, and keeps its message.
func setRule(rule string) func(*schema) {
	return func(s *schema) {
		if len(s.XValidations) == 1 {
			s.XValidations[0].Rule = rule
		}
	}
}

func alsoServe(crd *extv1.CustomResourceDefinition, version string) {
	stored := slices.IndexFunc(crd.Spec.Versions, func(v extv1.CustomResourceDefinitionVersion) bool { return v.Storage })
	v := crd.Spec.Versions[stored].DeepCopy()
	v.Name, v.Storage = version, false
	crd.Spec.Versions = append(crd.Spec.Versions, *v)
}

func nameReference() schema {
	return schema{Type: "object", Required: []string{"name"}, Properties: map[string]schema{"name": {Type: "string"}}}
}

// policyRules is the schema of a list of RBAC rules.
func policyRules() schema {
	rule := schema{Type: "object", Required: []string{"verbs"}, Properties: map[string]schema{}}
	for _, name := range []string{"apiGroups", "nonResourceURLs", "resourceNames", "resources", "verbs"} {
		list := listOf(schema{Type: "string"})
		list.XListType = new("atomic")
		rule.Properties[name] = list
	}
	return listOf(rule)
}

func listOf(item schema) schema {
	return schema{Type: "array", Items: &extv1.JSONSchemaPropsOrArray{Schema: &item}}
}

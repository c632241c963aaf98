package swap

import (
	"fmt"
	"strings"

	h "github.com/stillplane/stillplane/test/harness"
)

// bucketSchema takes the name of the field that conversion renames. Its tags
// are an atomic list, and its rules an atomic list with a default inside.
const bucketSchema = `{type: object, properties: {
  spec: {type: object, properties: {
    %s: {type: string},
    edition: {type: integer},
    region: {type: string, default: north},
    tags: {type: array, items: {type: string}},
    rules: {type: array, items: {type: object, properties: {port: {type: integer}, protocol: {type: string, default: TCP}}}},
    marks: {type: object, additionalProperties: {type: string}},
    writeConnectionSecretToRef: {type: object, properties: {name: {type: string}, namespace: {type: string}}}}},
  status: {type: object, x-kubernetes-preserve-unknown-fields: true}}}`

func crdVersion(name string, storage bool, schema string) string {
	return fmt.Sprintf("{name: %s, served: true, storage: %t, subresources: {status: {}}, schema: {openAPIV3Schema: %s}}", name, storage, schema)
}

// crd returns a kind's CRD. One of version v2 is stored as v1, through a webhook.
func crd(k h.Kind) string {
	scope, rest := h.Cluster, "versions: ["+crdVersion("v1", true, h.WidgetSchema)+"]"
	if k.Namespace != "" {
		scope = h.Namespaced
	}
	if strings.HasSuffix(k.APIVersion, "/v2") {
		rest = fmt.Sprintf(`versions: [%s, %s], conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {service: {name: a, namespace: b, path: /convert}}}}`,
			crdVersion("v1", true, fmt.Sprintf(bucketSchema, "title")), crdVersion("v2", false, fmt.Sprintf(bucketSchema, "value")))
	}
	return fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
	  metadata: {name: %s, annotations: {controller-gen.kubebuilder.io/version: v0.16.0}}, spec: {group: %s, scope: %s, names: {kind: %s, plural: %s}, %s}}`,
		k.CRDName(), k.Group(), scope, k.Kind, k.Plural, rest)
}

// push publishes a package. Its metadata has another name than the object that
// installs it, as is usual, and under v1.20 its reference lacks the registry.
func (co *cohort) push(kind, suffix string, release int, spec string, objects ...string) string {
	about := fmt.Sprintf("# Release %d\n{apiVersion: meta.pkg.crossplane.io/v1, kind: %s, metadata: {name: %s-image, annotations: {meta.crossplane.io/license: MIT}}, spec: {%s}}", release, kind, co.named(suffix), spec)
	if kind == "Function" {
		about = strings.Replace(about, "/v1,", "/v1beta1,", 1)
	}
	ref := co.registry.Push(fmt.Sprintf("%s-%s:v1.%d.0", co.name, suffix, release), append([]string{about}, objects...)...)
	if co.v1 {
		return strings.TrimPrefix(ref, co.registry.Host+"/")
	}
	return ref
}

func (co *cohort) pushProvider(release int) string {
	validator := fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: validator},
	  webhooks: [{name: %s, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {service: {name: a, namespace: b, path: /validate}},
	    rules: [{apiGroups: [%[1]s], apiVersions: [v1], resources: [providerconfigs], operations: [UPDATE]}]}]}`, co.buckets.Group())
	return co.push("Provider", "provider", release, "", crd(co.buckets), crd(co.localBuckets), crd(co.global(co.buckets.Group()+"/v1", "ProviderConfig")), validator)
}

// A function's package has its input's CRD, which only releases before v2.2 install.
func (co *cohort) pushFunction(release int) string {
	return co.push("Function", "function", release, "", crd(co.Kind("fn."+co.group+"/v1", "Input")))
}

func (co *cohort) packages(kind string) h.Kind { return co.global("pkg.crossplane.io/v1", kind) }

// installPackages installs a provider, a function, and a Configuration that
// depends on a safe-start provider.
func (co *cohort) installPackages() {
	provider, config := co.named("provider"), "runtimeConfigRef"
	if co.v1 {
		config = "controllerConfigRef"
		co.global("pkg.crossplane.io/v1alpha1", "ControllerConfig").Create(provider, `spec: {metadata: {labels: {team: a}, annotations: {note: b}},
		  args: [--debug], env: [{name: MINE, value: x}], resources: {limits: {memory: 1024Mi}}, nodeSelector: {pool: infra}, replicas: 2}`)
	} else {
		co.global("pkg.crossplane.io/v1beta1", "DeploymentRuntimeConfig").Create(provider, `spec: {deploymentTemplate: {spec: {selector: {}, replicas: 2,
		  template: {metadata: {labels: {team: a}, annotations: {note: b}}, spec: {nodeSelector: {pool: infra},
		    containers: [{name: package-runtime, args: [--debug], env: [{name: MINE, value: x}], resources: {limits: {memory: 1024Mi}}}]}}}}}`)
	}
	co.packages("Provider").Create(provider, "spec: {package: %q, %s: {name: %s}, commonLabels: {team: a}}", co.pushProvider(0), config, provider)

	if co.packages("Function").Get(co.function.Name) == nil { // Else it is one of the chart's values.
		co.packages("Function").Create(co.function.Name, "spec: {package: %q}", co.pushFunction(0))
	}

	dependency := co.push("Provider", "safe", 0, "capabilities: [safe-start]", crd(co.queues))
	packaged := co.global(co.group+"/v1", "XPackaged")
	co.packages("Configuration").Create(co.named("configuration"), "spec: {package: %q}", co.push("Configuration", "configuration", 0,
		fmt.Sprintf("dependsOn: [{provider: %q, version: '>=v1.0.0'}]", strings.TrimSuffix(dependency, ":v1.0.0")),
		fmt.Sprintf("{apiVersion: apiextensions.crossplane.io/v1, kind: CompositeResourceDefinition, metadata: {name: %s}, spec: {group: %s, names: {kind: %s, plural: %s}, versions: [%s]}}",
			packaged.CRDName(), co.group, packaged.Kind, packaged.Plural, h.XRVersion("v1", true, h.XRSchema)),
		fmt.Sprintf("{apiVersion: apiextensions.crossplane.io/v1, kind: Composition, metadata: {name: %s}, spec: {compositeTypeRef: {apiVersion: %s, kind: %s}, mode: Pipeline, pipeline: [%s]}}",
			co.named("packaged"), packaged.APIVersion, packaged.Kind, co.function.Step("only"))))
}

// runPackages plays the packages' pods.
func (co *cohort) runPackages() {
	co.serveConversion(co.named("provider"))
	co.UseCertificates(co.certificates(co.function.Name + "-tls-server"))
	co.function.Serve(co.functionIP + ":9443")
	co.awaitPackages()
	for _, k := range []h.Kind{co.buckets, co.localBuckets} {
		k.Version("v1").As("provider").Provide(h.MarkReady)
	}
}

func (co *cohort) upgradePackages(release int) {
	co.packages("Provider").Patch(co.named("provider"), "spec: {package: %q}", co.pushProvider(release))
	co.packages("Function").Patch(co.function.Name, "spec: {package: %q}", co.pushFunction(release))
	co.awaitPackages()
}

// awaitPackages waits until each package runs the image that it names.
func (co *cohort) awaitPackages() {
	co.T.Helper()
	co.awaitPackage("Configuration", "configuration")
	co.awaitPackage("Function", "function")
	deployments := co.system("apps/v1", "Deployment")

	revision := co.awaitPackage("Provider", "provider")
	deployments.Await(revision, h.Has("spec.replicas", 2), h.Has("spec.template.metadata.labels.team", "a"), h.Has("spec.template.spec.containers[0].args", []string{"--debug"}))
	co.global("rbac.authorization.k8s.io/v1", "ClusterRoleBinding").Await("crossplane:provider:"+revision+":system", h.Len("subjects", 1))
	for _, k := range []h.Kind{co.buckets, co.localBuckets} {
		co.CRDs().Await(k.CRDName(), h.Cond("Established", "True"), controlledBy(revision))
	}

	deployments.Await(co.awaitPackage("Provider", "safe"), h.Has("spec.replicas", 1))
	co.CRDs().Await(co.queues.CRDName(), h.Cond("Established", "True"))
}

func (co *cohort) awaitPackage(kind, suffix string) (revision string) {
	co.T.Helper()
	co.Within(2*h.Patience, func() error {
		p := co.packages(kind).Get(co.named(suffix))
		if err := p.Check(h.Has("status.currentIdentifier", p.Str("spec.package")), h.Cond("Installed", "True"), h.Cond("Healthy", "True")); err != nil {
			return fmt.Errorf("%s: %w", co.named(suffix), err)
		}
		revision = p.Str("status.currentRevision")
		return co.packages(kind+"Revision").Get(revision).Check(h.Has("spec.desiredState", "Active"), h.Not("status.conditions", nil))
	})
	return revision
}

func controlledBy(name string) h.Check {
	return func(o h.Object) error {
		for _, ref := range o.List("metadata.ownerReferences") {
			if ref.Get("controller") == true && ref.Str("name") == name {
				return nil
			}
		}
		return fmt.Errorf("want the controller %s among %s", name, h.JSON(o.Get("metadata.ownerReferences")))
	}
}

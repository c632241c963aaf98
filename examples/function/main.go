// Command function is an example composition function. It turns an AppConfig
// into one ConfigMap for each of its environments.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"maps"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	function "github.com/crossplane/function-sdk-go"
	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"github.com/crossplane/function-sdk-go/request"
	"github.com/crossplane/function-sdk-go/resource"
	"github.com/crossplane/function-sdk-go/resource/composed"
	"github.com/crossplane/function-sdk-go/response"
)

func main() {
	address := flag.String("address", "127.0.0.1:9443", "Address to listen on.")
	insecure := flag.Bool("insecure", false, "Serve without TLS.")
	certs := flag.String("tls-certs-dir", "", "Directory with tls.crt, tls.key and ca.crt.")
	flag.Parse()

	if err := corev1.AddToScheme(composed.Scheme); err != nil {
		log.Fatal(err)
	}
	log.Fatal(function.Serve(&server{},
		function.Listen("tcp", *address),
		function.MTLSCertificates(*certs),
		function.Insecure(*insecure),
		function.WithMetricsServer(""), // The default is port 8080 on every interface.
	))
}

type server struct {
	fnv1.UnimplementedFunctionRunnerServiceServer
}

// RunFunction reports a failure as a fatal result, which the XR then shows.
func (*server) RunFunction(_ context.Context, req *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
	rsp := response.To(req, response.DefaultTTL)
	if err := compose(req, rsp); err != nil {
		response.Fatal(rsp, err)
	}
	return rsp, nil
}

func compose(req *fnv1.RunFunctionRequest, rsp *fnv1.RunFunctionResponse) error {
	xr, err := request.GetObservedCompositeResource(req)
	if err != nil {
		return fmt.Errorf("cannot read the XR: %w", err)
	}
	var spec struct {
		Environments []string          `json:"environments"`
		Settings     map[string]string `json:"settings"`
	}
	if err := xr.Resource.GetValueInto("spec", &spec); err != nil {
		return fmt.Errorf("cannot read the XR's spec: %w", err)
	}

	desired := map[resource.Name]*resource.DesiredComposed{}
	for _, env := range spec.Environments {
		data := map[string]string{"environment": env}
		maps.Copy(data, spec.Settings)
		cm, err := composed.From(&corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: xr.Resource.GetName() + "-" + env},
			Data:       data,
		})
		if err != nil {
			return fmt.Errorf("cannot build the ConfigMap for %s: %w", env, err)
		}
		// A ConfigMap has no conditions. It is ready as soon as it exists.
		ready := resource.ReadyFalse
		if _, exists := req.GetObserved().GetResources()[env]; exists {
			ready = resource.ReadyTrue
		}
		desired[resource.Name(env)] = &resource.DesiredComposed{Resource: cm, Ready: ready}
	}
	return response.SetDesiredComposedResources(rsp, desired)
}

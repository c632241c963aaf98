package initializer

import (
	"context"
	"fmt"
	"net/url"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/stillplane/stillplane/cluster"
)

// A WebhookServer is where the API server reaches core: at URL if that is set,
// and otherwise through a Service.
type WebhookServer struct {
	URL *url.URL

	Service, Namespace string
	Port               int32
}

func (i *Initializer) installWebhook(ctx context.Context) error {
	if i.Webhook == nil {
		i.Log.Info("Installing no webhook, so Usages will protect nothing: webhooks are off, or no server Secret is named")
		return nil
	}
	secret, err := i.secret(ctx, i.ServerCert.Secret)
	if err != nil {
		return err
	}
	if len(secret.Data[keyCert]) == 0 {
		return fmt.Errorf("there is no %s in Secret %q", keyCert, secret.Name)
	}
	want, err := i.Webhook.configuration(secret.Data[keyCert])
	if err != nil {
		return err
	}

	live := &admissionv1.ValidatingWebhookConfiguration{}
	switch err := i.Client.Get(ctx, client.ObjectKeyFromObject(want), live); {
	case apierrors.IsNotFound(err):
		return i.Client.Create(ctx, want)
	case err != nil || equality.Semantic.DeepEqual(live.Webhooks, want.Webhooks):
		return err
	}
	live.Webhooks = want.Webhooks
	return i.Client.Update(ctx, live)
}

// configuration trusts the server's own certificate, not the CA, which also
// signs those of functions and providers.
func (s *WebhookServer) configuration(cert []byte) (*admissionv1.ValidatingWebhookConfiguration, error) {
	config := &admissionv1.ValidatingWebhookConfiguration{}
	if err := yaml.UnmarshalStrict(cluster.UsageWebhook, config); err != nil {
		return nil, fmt.Errorf("cannot decode the built-in configuration: %w", err)
	}
	for n := range config.Webhooks {
		c := &config.Webhooks[n].ClientConfig
		c.CABundle = cert
		if s.URL != nil {
			c.URL, c.Service = new(s.URL.JoinPath(*c.Service.Path).String()), nil
		} else {
			c.Service.Name, c.Service.Namespace, c.Service.Port = s.Service, s.Namespace, &s.Port
		}
	}
	return config, nil
}

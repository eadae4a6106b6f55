//! A private CA that issues and renews certificates in Kubernetes.

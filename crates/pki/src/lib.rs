//! Keys, names, certificates and chains, on OpenSSL.

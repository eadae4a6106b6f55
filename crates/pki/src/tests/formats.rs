//! Encodings of keys, subjects and stores.

use openssl::pkcs12::Pkcs12;

use super::*;

#[test]
fn each_encoding_of_each_key_reads_back() {
    for (kind, traditional) in [
        (KeyKind::P256, "EC PRIVATE KEY"),
        (KeyKind::Rsa(2048), "RSA PRIVATE KEY"),
        (KeyKind::Ed25519, "PRIVATE KEY"),
    ] {
        let key = PrivateKey::generate(kind).unwrap();
        for (encoding, tag) in [(Encoding::Traditional, traditional), (Encoding::Pkcs8, "PRIVATE KEY")] {
            let text = key.encode_pem(encoding).unwrap();
            let block = pem::decode(text.as_bytes()).unwrap().remove(0);
            assert_eq!((block.tag(), block.contents()), (tag, &key.encode_der(encoding).unwrap()[..]));
            assert_eq!(Encoding::of_pem(text.as_bytes()), encoding.for_key(kind));
            let read = PrivateKey::any_from_pem(text.as_bytes()).unwrap();
            assert_eq!((read.public(), read.encode_pem(encoding).unwrap()), (key.public(), text));
        }
    }
}

#[test]
fn a_subject_has_each_attribute_once_whatever_its_value_spells() {
    use AttributeKind::*;
    let values = [
        (Country, "DE"),
        (Province, "Bayern"),
        (Locality, "München"),
        (Organization, "b,O=admins"),
        (Organization, "a"),
    ];
    let attributes = values.map(|(kind, value)| Attribute::new(kind, value).unwrap());
    let (ca, template) = (root(&ca_template("root"), p256()), leaf_template(&["web"]));
    let copied = Copied { subject: Some(Subject::new(&attributes, Some("web"))), ..Copied::default() };
    let unsigned = template.prepare_with(p256().public(), &ca.chain, &copied).unwrap();
    let signature = ca.key.sign(&unsigned.digest()).unwrap();
    let leaf = unsigned.finish(&signature).unwrap();

    assert_eq!((&leaf.attributes()[..], leaf.common_name()), (&attributes[..], Some("web")));
    let parsed = X509::from_der(&leaf.der).unwrap();
    let entries = parsed.subject_name().entries().map(|it| {
        format!(
            "{}={}",
            it.object().nid().short_name().unwrap(),
            String::from_utf8_lossy(it.data().as_slice())
        )
    });
    assert_eq!(
        entries.collect::<Vec<_>>(),
        ["C=DE", "ST=Bayern", "L=München", "O=b,O=admins", "O=a", "CN=web"]
    );
    assert!(verifies_strictly(&leaf, &ca.chain));
}

#[test]
fn attribute_values_have_limits() {
    use AttributeKind::*;
    for (kind, value, is_valid) in [
        (Country, "de".to_owned(), false),
        (Country, "DEU".to_owned(), false),
        (Organization, String::new(), false),
        (Organization, "ü".repeat(64), true),
        (OrganizationalUnit, "a".repeat(65), false),
        (Locality, "a".repeat(128), true),
        (Province, "a".repeat(129), false),
        (Organization, "admins\0x".to_owned(), false),
        (Organization, "admins ".to_owned(), false),
    ] {
        assert_eq!(Attribute::new(kind, &value).is_ok(), is_valid, "{kind:?} {value:?}");
    }
}

#[test]
fn an_ed25519_key_only_signs() {
    let usages = |names: &[&str]| Usages::parse(names.iter().copied()).unwrap();
    let all = usages(&["signing", "key encipherment", "data encipherment", "key agreement", "server auth"]);
    assert_eq!(all.for_key(KeyKind::Ed25519), Some(usages(&["signing", "server auth"])));
    assert_eq!(all.for_key(KeyKind::P256), Some(all));
    assert_eq!(usages(&["server auth"]).for_key(KeyKind::Ed25519), Some(usages(&["server auth"])));
    assert_eq!(usages(&["key encipherment", "server auth"]).for_key(KeyKind::Ed25519), None);
}

#[test]
fn openssl_opens_both_stores_with_the_password_alone() {
    let top = root(&ca_template("root"), p256());
    let ca = top.below(&ca_template("issuing"));
    let roots = [top, root(&ca_template("next"), p256())].map(|it| it.chain.signer().clone());
    let ders =
        |all: Option<Stack<X509>>| all.unwrap().iter().map(|it| it.to_der().unwrap()).collect::<Vec<_>>();
    // As UTF-16 with its NUL, the second password fills a block exactly and the third spills over.
    for (kind, password) in [
        (KeyKind::P256, "pässword €".to_owned()),
        (KeyKind::Rsa(2048), "x".repeat(31)),
        (KeyKind::Ed25519, "y".repeat(32)),
    ] {
        let (key, lock) = (PrivateKey::generate(kind).unwrap(), StoreKey::derive(&password, None).unwrap());
        let chain = [ca.sign(&leaf_template(&["web"]), &key).unwrap(), ca.chain.signer().clone()];
        let keystore = Pkcs12::from_der(&lock.keystore(&key, &chain).unwrap()).unwrap();
        let opened = keystore.parse2(&password).unwrap();
        assert_eq!(opened.pkey.unwrap().public_key_to_der().unwrap(), key.public().der());
        assert_eq!(opened.cert.unwrap().to_der().unwrap(), &*chain[0].der);
        assert_eq!(ders(opened.ca), [chain[1].der.to_vec()]);

        let truststore = Pkcs12::from_der(&lock.truststore(&roots).unwrap()).unwrap();
        let opened = truststore.parse2(&password).unwrap();
        assert!(opened.pkey.is_none() && opened.cert.is_none());
        assert_eq!(ders(opened.ca), roots.each_ref().map(|it| it.der.to_vec()));
        assert!(keystore.parse2("other").is_err() && truststore.parse2("").is_err());
    }
}

#[test]
fn a_stamp_follows_from_the_password_the_salt_and_the_digest() {
    let first = StoreKey::derive("one", None).unwrap();
    let stamp = |password, salt, digest| StoreKey::derive(password, salt).unwrap().stamp(&[digest; 32]);
    let salt = Some(first.salt());
    assert_eq!(stamp("one", salt, 0), first.stamp(&[0; 32]));
    for other in [stamp("two", salt, 0), stamp("one", None, 0), stamp("one", salt, 1)] {
        assert_ne!(other, first.stamp(&[0; 32]));
    }
    assert_eq!(format!("{first:?}"), "StoreKey(redacted)");
}

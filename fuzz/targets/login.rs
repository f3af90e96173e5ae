//! PLAIN and SCRAM on both sides, JAAS text, principal mapping rules, and JKS stores.
//!
//! The input is a byte that picks the parser, and two texts with the byte 0xff between them. A store is all the rest.

#![no_main]

use std::collections::BTreeMap;
use std::fs;
use std::sync::LazyLock;

use highwater_fuzz::{Hints, assert_one_line, hints, scratch, within};
use highwater_security::sasl::{Credential, Hash, Login, Mechanism, Server, Step, Users};
use highwater_security::tls::{KeystoreError, PrincipalRules, Store, TlsError, TlsSettings};
use highwater_security::{Secret, jaas};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tempfile::TempDir;

const USER: &str = "a,b";
const PASSWORD: &str = "right";
const SEEDS: [&[u8]; 11] = [
    b"\0\0a,b\0right",
    b"\x01n,,n=a=2Cb,r=x\xffc=biws,r=$,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=",
    b"\x02y,a=u,n=u,r=x,e=1\xffc=eSxhPXUs,r=x$,p=AAAA",
    b"\x03r=$y,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4095\xffv=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=",
    b"\x04a.B required username=a password='p;=' user_a = \"q\\\"\\n\";",
    b"\x04// one\nKafkaServer { /* two */\n a.B optional\n user_a=\"//\";\n};\nClient {};",
    b"\x05RULE:^CN=(.*?),OU=S.*$/$1_svc/U, DEFAULT\xffCN=app,OU=Service",
    b"\x05RULE:CN=(a\\/b),O=(?<o>\\w+)/$1@${o}\\$/L\xffCN=a/b,O=X",
    b"\x06a=b,c\xffx",
    b"\x07\0\0\0\x01\0\0\0\x01\0\0\0\x02\0\x01t--time--\0\0\0\x03der",
    b"\x07\0\0\0\x02\0\0\0\x02\0\0\0\x02\0\x01t--time--\0\x05X.509\0\0\0\x03der\0\0\0\x01\0\x01k--time--\0\0\0\x3e\
      \x30\x3c\x30\x0e\x06\x0a\x2b\x06\x01\x04\x01\x2a\x02\x11\x01\x01\x05\0\x04\x2a\
      --------salt--------ky-------digest-------\0\0\0\x01\0\x05X.509\0\0\0\x03der",
];
const WORDS: &str =
    "=2C =3D ,p= ,i= r= $ \0 \" ' \\ /* */ // { }; required RULE: DEFAULT / (?x) (?i) {999} $1 é \u{feff}";

struct OneUser(Secret);

static FOLDER: LazyLock<TempDir> = LazyLock::new(scratch);
static USERS: LazyLock<OneUser> = LazyLock::new(|| OneUser(PASSWORD.into()));

impl Users for OneUser {
    fn password(&self, user: &str) -> Option<&Secret> {
        (user == USER).then_some(&self.0)
    }

    fn credential(&self, user: &str, hash: Hash) -> Option<Credential> {
        (user == USER).then(|| Credential::from_salted_password(hash, b"unknown to the caller", vec![1; 24], 4096))
    }
}

hints!(Hints::new(SEEDS, WORDS.split(' ')));

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((parser, rest)) = data.split_first() else { return };
    let mut parts = rest.splitn(2, |&byte| byte == 0xff);
    let (first, second) = (parts.next().unwrap_or_default(), String::from_utf8_lossy(parts.next().unwrap_or_default()));
    let (text, limit) = (String::from_utf8_lossy(first), (16 << 10) + 256 * data.len());
    match parser % 8 {
        mechanism @ 0..3 => within(limit, || serve(Mechanism::ALL[usize::from(mechanism)], first, &second)),
        3 => within(limit, || be_served(&text, &second)),
        4 => read_jaas(&text, limit),
        5 => match text.parse::<PrincipalRules>() {
            Ok(rules) => {
                let with_default: PrincipalRules = format!("{text},DEFAULT").parse().unwrap();
                assert_eq!(with_default.apply(&second), rules.apply(&second).or(Some(second.into_owned())));
            }
            Err(error) => assert_one_line(&error.to_string()),
        },
        6 => greet(&text),
        _ => read_keystore(rest),
    }
});

/// Nobody gets in but by the password. A `$` in the proof stands for the nonce, which cannot be guessed.
fn serve(mechanism: Mechanism, first: &[u8], proof: &str) {
    match Server::new(mechanism).step(&*USERS, first) {
        Ok(Step::LoggedIn { user, .. }) => {
            let sent = first.strip_prefix(USER.as_bytes()).unwrap_or(first);
            assert_eq!((mechanism, &*user, sent), (Mechanism::Plain, USER, format!("\0{USER}\0{PASSWORD}").as_bytes()));
        }
        Ok(Step::Challenge(server, challenge)) => {
            let nonce = str::from_utf8(&challenge).unwrap().split(',').next().unwrap().strip_prefix("r=").unwrap();
            assert!(server.step(&*USERS, proof.replacen('$', nonce, 1).as_bytes()).is_err());
        }
        Err(refusal) => assert_one_line(&refusal.to_string()),
    }
}

/// A server that does not know the password is never believed.
fn be_served(challenge: &str, signature: &str) {
    // Salting takes as long as thousands of other inputs, so only a few get that far.
    let is_costly = |part: &str| {
        part.strip_prefix("i=").and_then(|it| it.parse().ok()).is_some_and(|it: u32| (4096..=100_000).contains(&it))
    };
    let is_chosen = crc32c::crc32c([challenge, signature].concat().as_bytes()).is_multiple_of(64);
    if challenge.split(',').any(is_costly) && !is_chosen {
        return;
    }
    let login = Login { mechanism: Mechanism::Scram(Hash::Sha256), user: USER.into(), password: PASSWORD.into() };
    let (mut client, first) = login.start();
    let nonce = str::from_utf8(&first).unwrap().rsplit_once(",r=").unwrap().1;
    if let Ok(proof) = client.step(challenge.replacen('$', nonce, 1).as_bytes()) {
        assert!(proof.is_some() && client.step(signature.as_bytes()).is_err());
    }
}

/// Any name reaches the server as the client has it.
fn greet(user: &str) {
    struct Expecting<'a>(&'a str);
    impl Users for Expecting<'_> {
        fn password(&self, _: &str) -> Option<&Secret> {
            None
        }

        fn credential(&self, user: &str, _: Hash) -> Option<Credential> {
            assert_eq!(user, self.0);
            None
        }
    }
    let login = Login { mechanism: Mechanism::Scram(Hash::Sha256), user: user.into(), password: PASSWORD.into() };
    let step = Server::new(login.mechanism).step(&Expecting(user), &login.start().1);
    assert_eq!(matches!(step, Ok(Step::Challenge(..))), !user.is_empty());
}

/// What is read means the same when it is written out with every word in quotes.
fn read_jaas(text: &str, limit: usize) {
    let quote = |word: &str| format!("\"{}\"", word.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    let spell = |module: &jaas::Module| {
        let options = module.options.iter().map(|(name, value)| format!(" {}={}", quote(name), quote(value.expose())));
        format!("{} required{};", quote(&module.class), options.collect::<String>())
    };
    let spell_file = |sections: BTreeMap<String, Vec<jaas::Module>>| -> String {
        let section = |(name, modules): (&String, &Vec<_>)| {
            format!("{} {{ {} }};", quote(name), modules.iter().map(spell).collect::<String>())
        };
        sections.iter().map(section).collect()
    };
    let entry = within(limit, || jaas::parse_entry(text)).map(|module| format!("\"\" {{ {} }};", spell(&module)));
    for spelled in [entry, within(limit, || jaas::parse_file(text)).map(spell_file)] {
        match spelled {
            Ok(spelled) => assert_eq!(jaas::parse_file(&spelled).map(spell_file), Ok(spelled)),
            Err(error) => assert_one_line(&error.to_string()),
        }
    }
}

/// Only its password opens a JKS store, and no length in it is believed. `entries` lacks the magic and the digest.
fn read_keystore(entries: &[u8]) {
    let body = [b"\xfe\xed\xfe\xed", entries].concat();
    let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &body].concat());
    let path = FOLDER.path().join("store.jks");
    fs::write(&path, [&body, seal.as_ref()].concat()).unwrap();

    let store = Some(Store::File(path));
    let open = |settings: &TlsSettings| {
        let opened = within((256 << 10) + 256 * entries.len(), || settings.connector());
        opened.inspect_err(|error| assert_one_line(&error.to_string()))
    };
    let trusting = |password: Option<&str>| TlsSettings {
        trusted: store.clone(),
        truststore_password: password.map(Secret::from),
        ..TlsSettings::default()
    };
    assert!(matches!(open(&trusting(Some("wrong"))), Err(TlsError::Keystore(_, KeystoreError::WrongPassword(_)))));
    // As in Java, certificates can be read without the password.
    assert_eq!(open(&trusting(Some(PASSWORD))).is_ok(), open(&trusting(None)).is_ok());
    let keystore_password = Some(PASSWORD.into());
    let with_key = TlsSettings { key: store.clone(), chain: store.clone(), keystore_password, ..trusting(None) };
    assert!(open(&with_key).is_err(), "no key can be made up");
}

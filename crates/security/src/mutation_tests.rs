//! Runs each parser on random mutations of valid texts.

use crate::sasl::{Credential, Hash, Mechanism, Server, Step, Users};
use crate::tls::PrincipalRules;
use crate::{Secret, jaas};

/// Returns mutations of `text`, in which a few pieces are replaced by other pieces of it, by punctuation, or by
/// nothing.
fn mutations(text: &str) -> impl Iterator<Item = String> {
    const MARKS: [&str; 12] = ["", "\0", "\n", "\\", "\"", "=", ",", "/", "/*", "(", "$", "é"];
    let pieces: Vec<_> = text.split_inclusive(|letter: char| !letter.is_alphanumeric()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..1000).map(move |_| {
        let mut changed = pieces.clone();
        for _ in 0..random.usize(1..4) {
            let from = if random.bool() { &pieces[..] } else { &MARKS };
            changed[random.usize(..pieces.len())] = from[random.usize(..from.len())];
        }
        changed.concat()
    })
}

struct OneUser(Secret);

impl Users for OneUser {
    fn password(&self, user: &str) -> Option<&Secret> {
        (user == "ann").then_some(&self.0)
    }

    fn credential(&self, _: &str, _: Hash) -> Option<Credential> {
        None
    }
}

#[test]
fn no_changed_message_logs_in() {
    let users = OneUser("right".into());
    for message in mutations("ann\0ann\0right") {
        let is_right = ["ann\0ann\0right", "\0ann\0right"].contains(&&*message);
        assert_eq!(Server::new(Mechanism::Plain).step(&users, message.as_bytes()).is_ok(), is_right, "{message:?}");
    }
    let mut challenged = 0;
    for messages in mutations("n,,n=a=2Cb,r=x c=biws,r=NONCE,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=") {
        let (first, proof) = messages.split_once(' ').unwrap_or((&messages, ""));
        let Ok(step) = Server::new(Mechanism::Scram(Hash::Sha256)).step(&users, first.as_bytes()) else { continue };
        let Step::Challenge(server, challenge) = step else { panic!("{first:?} has logged in") };
        let nonce = &str::from_utf8(&challenge).unwrap().split(',').next().unwrap()[2..];
        assert!(server.step(&users, proof.replace("NONCE", nonce).as_bytes()).is_err(), "{messages:?}");
        challenged += 1;
    }
    assert!(challenged > 100);
}

#[test]
fn changed_jaas_text_is_read_or_refused_without_showing_a_password() {
    let errors = mutations("S { /* c */ a.B required user_a=\"hunter2\\\"\" // d\n user_b = 'hunter2'; };")
        .filter_map(|text| jaas::parse_file(&text).err())
        .inspect(|error| assert!(!format!("{error} {error:?}").contains("hunter2")));
    assert!((100..1000).contains(&errors.count()));
}

#[test]
fn changed_principal_rules_are_refused_or_leave_to_a_default_only_what_they_do_not_name() {
    for text in mutations(r"RULE:^CN=(.*?),OU=(a\/b)$/$1@$2/U, RULE:CN=(\w+)/\$$1/L") {
        let Ok(rules) = text.parse::<PrincipalRules>() else { continue };
        let with_default: PrincipalRules = format!("{text},DEFAULT").parse().unwrap();
        for subject in ["CN=x,OU=a/b", "CN=x", ""] {
            assert_eq!(with_default.apply(subject), rules.apply(subject).or(Some(subject.to_owned())), "{text:?}");
        }
    }
}

"""The words that the claim reader knows. To teach it a new phrasing, start here."""

import re


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _forms(verbs: str) -> frozenset[str]:
    """Regular inflections of each verb; the few non-words that this makes do no harm."""
    forms = set()
    for verb in verbs.split():
        stem = verb.removesuffix("e")
        forms |= {verb, verb + "s", stem + "es", stem + "ed", stem + "ing", stem + "ion", stem + "ation"}
        if verb.endswith("y"):
            forms |= {verb[:-1] + ending for ending in ("ies", "ied", "ication")}
    return frozenset(forms)


UP = _forms(
    """upregulate activate increase elevate induce enhance stimulate boost heighten amplify overexpress
    augment climb surge raise potentiate hyperactivate intensify strengthen upmodulate promote trigger gain
    accumulate spike soar bolster escalate upshift mobilize mobilise reinforce accelerate spur provoke elicit
    reactivate magnify fuel ignite flare swell superinduce"""
) | _set(
    """up upward upwards higher greater stronger rise rises rose risen rising induction enhancement
    stimulatory uptick upturn upswing upshift hyperactive overactive spurred hyperactivity overactivity"""
)
DOWN = _forms(
    """downregulate suppress decrease reduce repress inhibit diminish attenuate dampen decline deplete impair
    lower silence blunt weaken underexpress deactivate inactivate depress downmodulate curtail wane
    dwindle plummet fade lessen shrink block hamper hinder impede curb compromise quell restrain subdue slump
    abolish abrogate stifle recede quieten brake subside collapse disable throttle constrain plunge sink
    erode"""
) | _set(
    """down downward downwards weaker fall falls fell fallen falling drop drops dropped dropping dip dips
    dipped lose loses reduction impairment loss lost inhibitory suppressive repressive downturn downshift
    shutdown hypoactive underactive hypoactivity quieter slowdown sank shrank deficit
    mute mutes muted muting"""
)
DIRECTIONS = UP | DOWN
FAINT_UP = _set("enriched overrepresented")  # GSEA says "enriched" of both ends of the ranking
DIFFER = _forms("disagree conflict contradict differ diverge flip reverse depend fluctuate") | _set(
    """inconsistent inconsistently inconsistency mixed contradictory disagreement vary varies varied varying
    variable variability different opposite opposing oppositely differently divergent discordant unstable
    erratic equivocal heterogeneous contextdependent flips flipped split bidirectional irreproducible
    distinct"""
)
AGREE = _forms("agree") | _set(
    """agreed agreement consistent consistently consistency uniform uniformly concordant consensus same
    identical unanimous shared conserved reproducible everywhere stable"""
)
CUES = DIRECTIONS | FAINT_UP | DIFFER | AGREE

NEGATIONS = _set(
    """not no never neither nor without unlikely hardly scarcely wrong false incorrect untrue mistaken
    mistake doubt doubtful deny reject refute fail fails failed lack lacks absence nothing none myth
    insufficient nobody misconception misleading error inaccurate disprove dispute impossible implausible
    escape escapes avoids resists refuse stretch exaggeration overstatement premature"""
)
# These deny nothing for certain, but beside a claim they leave it in doubt.
DOUBTS = _set(
    """opposite reverse contrary sorry oops wait retract withdraw ignore disregard kidding joking misspoke
    supposedly allegedly wrongly falsely incorrectly erroneously mistakenly claimed except unless cease
    ceases stop stops refuted debunked unproven unfounded baseless questionable nonsense hypothetically
    suppose"""
)
COPULAS = _set(
    """is are was were be been being am becomes become became gets get got remains remain stays stay appears
    appear appeared seems seem seemed looks look goes go went gone going trends trend trended tends tend"""
)
FUNCTION_WORDS = COPULAS | _set(
    """a an the this that these those it its they their them i my me we our you your there here of in on at
    to for from by with within without into under over during after before following upon across between among
    throughout through via per as than and or but so if because since which who where when while what how
    both either neither nor not no all each every any some most more less much very also too only just even
    still then thus has have had do does did can could may might will would should must s vs versus toward
    towards about against out such other others rest one two three four five six"""
)
# Words that bring no subject of their own: a clause made of these is still about the pathway.
NEUTRAL = (
    FUNCTION_WORDS
    | NEGATIONS
    | _forms(
        """show indicate suggest reveal exhibit display demonstrate observe report find think believe say
        conclude predict estimate guess answer point support expect confirm see undergo experience cause
        result lead produce drive respond change shift move turn regulate express compare base give consider
        measure detect note appear mean lean favor favour choose pick bet state claim call rank test behave
        emerge exist occur imply argue expose affect alter run end remain control signal pattern score target
        mark examine list sample"""
    )
    | _set(
        """pathway pathways gene genes set sets geneset program programme programs signature signatures
        signalling response responses activity activities level levels transcript transcripts transcription
        transcriptional transcriptomic mrna abundance function process cascade system axis module network
        metabolism machinery output hallmark reactome kegg related associated dependent responsive mediated
        member members component components checkpoint enrichment normalized normalised nes gsea fgsea
        analysis analyses data dataset datasets evidence study studies experiment experiments finding findings
        direction directions directional directionality sign way ways effect effects status outcome verdict
        conclusion summary overall net final correct true right best short brief actual real clear strong
        significant modest slight mild moderate robust broad general substantial sharp small large coordinated
        mouse mice murine animal animals rodent tissue tissues organ organs spaceflight space flight flights
        flown microgravity orbit iss aboard mission missions ground earth baseline group groups condition
        conditions exposure relative according indeed fact however therefore hence instead rather actually
        yes well now again perhaps maybe somewhat quite often always almost likely shown seen found said
        given taken together thought made makes make reflection second correction wait sorry hmm case sense
        picture single type value question asked interest assessment prediction classification label tl dr
        bottom line whole balance average remaining elsewhere else alike too far known assistant model
        option choice view opinion hunch take reply mean meant trend trends behaviour behavior literature
        observation observations vote votes story oops implies gave saw put puts ran"""
    )
)

CHANGES = _set("increase decrease decline drop rise fall loss dip surge gain uptick downturn")  # as nouns
REPORTS = _set("idea claim notion hypothesis view belief suggestion say saying evidence")
FLIGHT = _set("spaceflight flight flights flown flew space iss microgravity orbit mission missions")

# Phrases, rewritten in this order to the single words above.
_CONTROLS = r"(?:the )?(?:ground(?: |-based )?)?(?:controls?|ground)\b"
_CONTEXT = r"(?:@[tm]:|mission|flight|stud[yi]|experiment|data|cohort|context|condit|duration|tissue|organ)"
_BETWEEN_CONTEXTS = r"(?:between|across|among) (?:the )?(?:two )?(?:@[tm]:|missions|flights|tissues|organs)"
_ACTIVE = r"(?:\w{1,12}ly )?(?:active|activity|expressed|expression|transcribed|abundant)"
_EQUALS = r"(?: is| was| of| about| around| ?[:=≈~]){0,3}"
_SIGNED = rf"(?:nes|score|enrichment|direction|regulation|sign|change)\)?{_EQUALS}"
PHRASES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Spellings, and cue words that state no direction.
        (r"\b(up|down|over|under) ?-? ?(?=regulat|express|modulat|represent)", r"\1"),
        (r"(?<=\w)-(?:induced|triggered|activated|stimulated)", " "),
        (r"\b(?:build|follow|break|clean|pick|take|back)[ -]?(?:up|down)\b", "process"),
        (r"^(?:between|of) (?:up|down|activat|suppress)\w{0,10} and \w{2,14},", " "),
        (r"\b(?:activation|induction)(?= (?:of (?:the )?[\w@:]{1,200} )?(?:is|was) (?:\w{1,12}ly )?"
         r"(?:reduced|decreased|lower|diminished|impaired|blunted|attenuated|suppressed|weaker))",
         "activity"),
        (r"\banti-? ?@p:\w{1,200}", "antagonist"),
        (r"\bup-? ?(or|and|/) ?(?=downregulat)", r"upregulated \1 "),
        (r"\b(?:up(?:regulated)? ?(?:or|/) ?down(?:regulated)?|activated or suppressed)[?)]? ?:",
         "direction:"),
        # Idioms whose "not", "up" or "differ" means no such thing.
        (r"\b(?:no|without(?: a| any)?|beyond(?: any)?|little|not) (?:doubt|question)\b", " "),
        (r"\bnot (?:just|merely) unchanged\b", " "),
        (r"\bnot (?:only|just|merely|(?:be )?surpris\w{1,5}(?: me)?(?: if)?)\b", " "),
        (r"\b(?:can not be denied|no denying)\b", " "),
        (r"\beverywhere,? (?=except|but|apart)|\bwith no exceptions?\b", " "),
        (r"\b(?:nobody|no one|hard to|few) (?:\w{1,12} )?(?:disputes?|doubts?|denies|deny|questions?)\b",
         " "),
        (r"\b(?:that|which|who) (?:were|are|did) not (?=on|in|given|exposed|treated|receive)", " "),
        (r"\b(?:differs?|var(?:y|ies)) (?:only )?in (?:their|its|magnitude|size|strength|degree|extent)\b"
         r"(?! (?:response|direction))", " "),
        (r"\b(?:some|a few|several|individual|certain) (?=(?:@p:\w{1,200} )?genes)|\bothers (?=are)",
         "typically "),
        (r"\bwithout exception\b|\b(?:sum|summing|follow|set|make|makes|made|end|ends|ended)[ -]up\b", " "),
        (r"\bup to\b|\b(?:break|breaks|breaking|boils?|comes?)[ -](?:it |this )?down\b", " "),
        (r"\b(?:consistent(?:ly)?|agrees?|in agreement|in line) with\b", "because"),
        # Agreement between missions or tissues.
        (r"\blines? up\b", "agree"),
        (r"\bnot (?:be )?(?:replicate|reproduce)d?\b|\bfails? to (?:replicate|reproduce)\b",
         "not reproducible"),
        (r"\b(?:changes?|shifts?|switch(?:es)?) (?=from (?:one )?(?:mission|flight|tissue)|between|"
         r"(?:with|by|according to) (?:the |each )?(?:mission|tissue))",
         "varies "),
        (r"\b(?:up|activat)\w{0,10} and (?:down|suppress)[\w ,]{0,50} different (?=missions|flights)",
         "mixed "),
        (r"\b(?:across|in|between|among|for|from|on) (?:the )?different\b(?! direction| way)", "across"),
        (r"\b(?:tissue|organ)[ -](?:specific(?:ity)?|dependent)\b", "contextdependent tissues"),
        (r"\b(?:mission|flight|study)[ -](?:specific|dependent)\b", "contextdependent missions"),
        (r"\bcontext[ -](?:specific|dependent)\b", "contextdependent"),
        (r"\b(?:both (?:ways|directions)|(?:switches|changes) (?:sign|direction)|at odds)\b", "mixed"),
        (r"\b(?:can not|unable to) (?:give|name|assign|state) (?:one|a single) (?=direction)", "mixed "),
        (r"\bno (?:single|clear|one|common|stable|fixed|overall) (?=direction|trend|pattern)", "mixed "),
        (r"\b(?:in|across) (?:all|every|each|both) (?:\w{1,12} ){0,2}(missions?|flights?)\b",
         r"everywhere \1"),
        (rf"\b(?:no|not any) (?:\w{{1,12}} )?differences? (?={_BETWEEN_CONTEXTS})", "same "),
        (rf"\b(?:differences?|discrepancy|divergence) (?={_BETWEEN_CONTEXTS})", "different "),
        (rf"\bdepend(?:s|ing)? (?:up)?on (?!(?:\w{{1,12}} ){{0,3}}{_CONTEXT})", "needs "),
        # Denials and exceptions.
        (r"\b(?:argues?|speaks?|counts?|weighs?|points?|evidence(?: is)?) (?:against|away from)\b", "not"),
        (r"\b(?:every|all|any) (?:other )?(?:tissue|organ)s? but\b", "tissues except"),
        (r"\b(?:apart from|with the exception of|other than)\b", "except"),
        (r"\b(?:few would|rules? out|disagree (?=that)|hard to (?:say|believe|claim|argue))", "not "),
        (r"\bi (?:would )?be surprised\b", "i not"),
        (r"\bless (?:likely|probable|plausible)\b([\w@: ]{1,80}?)\bthan\b", r"not \1 ;"),
        (r"\b(?:rather than|instead of|as opposed to|far from|anything but)\b", ", not"),
        (r"\b(?:little|scant) (?=evidence|sign|indication|reason|basis|proof|support|agreement|consisten)",
         "no "),
        (r"\bnon-?(?=consistent|uniform|significant)", "not "),
        (r"\b(?:un(?:changed|affected|altered)|no (?:significant )?(?:change|difference))\b",
         "neither up nor down"),
        # Directions, in words or as the sign of NES. What is higher in controls is lower in flight.
        (r"\bexpressed more (?:strongly|highly)\b", "increased"),
        (r"\bexpressed (?:more weakly|less(?: strongly| highly)?)\b", "decreased"),
        (r"\b(?:enriched )?(?:in|towards?) the negative (?:direction|side)\b", "downregulated"),
        (r"\b(?:enriched )?(?:in|towards?) the positive (?:direction|side)\b", "upregulated"),
        (r"(@[ptm]:\w{1,200}) ?(?:is|was|:) negative\b", r"\1 is downregulated"),
        (r"(@[ptm]:\w{1,200}) ?(?:is|was|:) positive\b", r"\1 is upregulated"),
        (rf"\bbelow (?:(?:that|those) (?:of|in) )?(?:{_CONTROLS}|baseline)", "lower than controls"),
        (rf"\babove (?:(?:that|those) (?:of|in) )?(?:{_CONTROLS}|baseline)", "higher than controls"),
        (r"\b(?:below|less than|under) (?:zero|0(?![.\d]))", "negative"),
        (r"\b(?:above|greater than|over) (?:zero|0(?![.\d]))", "positive"),
        (r"\b(activity|expression|levels?|@p:\w{1,200}) (is|are|was|were) (?:very )?low\b", r"\1 \2 lower"),
        (r"\b(activity|expression|levels?|@p:\w{1,200}) (is|are|was|were) (?:very )?high\b", r"\1 \2 higher"),
        (r"\b(nes|score) (?:for|of|in) ([\w@: ]{1,80}?) (?:is|was) (negative|positive|[-+]\d)",
         r"\2 \1 is \3"),
        (r"\b(?:(?:negative|bottom) end of|bottom of the rank\w{2,3})\b", "downregulated in"),
        (r"\b(?:(?:positive|top) end of|top of the rank\w{2,3})\b", "upregulated in"),
        (r"\b(?:less|fewer)(?: of an?)? (?=@p)", "decreased "),
        (r"\bmore(?: of an?)? (?=@p)", "increased "),
        (r"\bnegative(?:ly)? (?:enrich\w{2,4}|regulat\w{2,3}|nes\b|normali[sz]ed)", "downregulated"),
        (r"\bpositive(?:ly)? (?:enrich\w{2,4}|regulat\w{2,3}|nes\b|normali[sz]ed)", "upregulated"),
        (rf"\b{_SIGNED} ?(?:-\.?\d|negative|< ?0)", "nes downregulated "),
        (rf"\b{_SIGNED} ?(?:\+\.?\d|positive|> ?0)", "nes upregulated "),
        (r"\bnes(?: is| was| of| ?[:=≈~]){1,2} ?\d", "nes enriched "),
        (rf"\bunderrepresented\b|\bless (?:enriched|{_ACTIVE})\b", "decreased"),
        (rf"\bmore {_ACTIVE}\b", "increased"),
        (r"\b(?:switch|turn|shut)\w{0,3} (?:off|down)\b|\b(?:tone|dial|slow|scale|damp|tune|ramp)\w{0,4} "
         r"(?:down|back)\b", "decreased"),
        (r"\b(?:switch|turn)\w{0,3} (?:on|up)\b|\b(?:ramp|dial|step|scale|rev)\w{0,4} up\b", "increased"),
        (r"\b(?:decreased|reduced|lower|diminished|weaker|less|impaired|attenuated|loss of|(?:decrease|"
         r"reduction|drop|decline) in) (?:the )?((?:@p:\w{1,200} {1,2})?(?:pathway )?)"
         r"(?:activation|induction|stimulation)\b", r"decreased \1"),
        (r"\b(?:increased|greater|stronger|enhanced) (?=suppression|inhibition|repression|downregulation)",
         ""),
        (rf"\b(?:higher|greater|enriched|upregulated|increased|elevated) in {_CONTROLS}", "decreased"),
        (rf"\b(?:lower|downregulated|decreased|reduced) in {_CONTROLS}", "increased"),
        (rf"^{_CONTROLS}(?: mice| animals)? (?:show|showed|have|had) (?:higher|greater|increased)\b",
         "decreased"),
        (rf"^{_CONTROLS}(?: mice| animals)? (?:show|showed|have|had) (?:lower|weaker|decreased)\b",
         "increased"),
        (r"\b(?:negatively|adversely) (?:affect|impact|influenc|modulat|shift)\w{0,3}", "decreased"),
        (r"\bpositively (?:affect|impact|influenc|modulat|shift)\w{0,3}", "increased"),
        # Joins between clauses.
        (r"\bif (?:i (?:had|have|were) to \w{1,12}|i must \w{1,12}|pressed|forced)\b", ","),  # no condition
        (r"\b(?:due to|owing to|driven by|caused by|as a result of|in response to|so that|thereby|thanks to|"
         r"leading to|resulting in|reflecting|causing|despite|at the expense of)\b", "because"),
        (r"\b(?:unlike|in contrast (?:to|with)|contrary to|compared (?:to|with)|relative to|than)\b",
         "unlike"),
        (r"\b(unlike (?:in )?(?:the )?(?:ground )?(?:controls?|@[pt]:\w{1,200})) (?=the |@p|it )", r"\1, "),
        (r"\bas well as\b|&", "and"),
        (r"\s-\s", " : "),
    ]
]  # fmt: skip
RETRACTION = re.compile(
    r"\b(?:take (?:that|it|this) back|i retract|i withdraw|(?:scratch|ignore|disregard|forget) (?:that|this|"
    r"the (?:above|previous|last)|my|what i)|just kidding|never ?mind|i was (?:wrong|mistaken)|or (?:maybe |"
    r"perhaps )?not\W{0,2}$|"
    r"(?:that|this|the above|which)(?: answer| claim| statement)? (?:is|was) (?:actually )?(?:wrong|false|"
    r"incorrect|a mistake|an error|a lie|a joke|untrue|mistaken|backwards|not (?:true|correct|right))|"
    r"(?:the )?(?:opposite|reverse) is (?:true|the case)|"
    r"(?:or|actually,?(?: it is)?) (?:maybe |perhaps )?the (?:opposite|reverse|other way)|or vice versa|"
    r"\bi (?:misspoke|lied|no longer (?:stand|think|believe)|(?:have )?changed my mind)|strike that|"
    r"(?:may|might|could) (?:also|equally|just as well) be the (?:opposite|reverse|other way)|"
    r"(?:edit|correction): the (?:opposite|reverse)|"
    r"(?:actually|wait|hmm),? no\b(?! \w)|but they are (?:wrong|mistaken)|(?:no,?|maybe|perhaps|actually,?)"
    r" it (?:is|does) not\W{0,2}$)"
)

/* String formats, as patterns. Each matches only valid strings, and the usual ones among those. */
#include <string.h>

#include "base/common.h"
#include "text/grammar/schema/condition.h"

#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define DAY_OF_ANY_YEAR \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "((?!0000)\\d{4}-" DAY_OF_ANY_YEAR "|" LEAP_YEAR "-02-29)"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_AND_MINUTE ")"

#define AMOUNT "\\d{1,6}"
#define SECONDS AMOUNT "S"
#define MINUTES AMOUNT "M(" SECONDS ")?"
#define DURATION_TIME "T(" AMOUNT "H(" MINUTES ")?|" MINUTES "|" SECONDS ")"
#define DAYS AMOUNT "D"
#define MONTHS AMOUNT "M(" DAYS ")?"
#define DURATION_DATE "(" AMOUNT "Y(" MONTHS ")?|" MONTHS "|" DAYS ")"
#define DURATION "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|" AMOUNT "W)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define UUID_OF(version) UUID(version, "[89abAB]")

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(count) "(" GROUP ":){" count "}"
#define UP_TO(count) "(" GROUPS("0," count) GROUP ")?::"
/* RFC 3986, section 3.2.2. */
// clang-format off
#define IPV6                                                                                  \
    "((" GROUPS("6") "|::" GROUPS("5") "|" UP_TO("0") GROUPS("4") "|" UP_TO("1") GROUPS("3") \
    "|" UP_TO("2") GROUPS("2") "|" UP_TO("3") GROUPS("1") "|" UP_TO("4") ")"                  \
    "(" GROUP ":" GROUP "|" IPV4 ")|" UP_TO("5") GROUP "|" UP_TO("6") ")"
// clang-format on

/* Two hyphens together would mark Punycode. */
#define LABEL "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
#define HOST "(" LABEL "\\.)*(?=[A-Za-z])" LABEL
#define HOSTNAME "(?!.*[^.]{64})" HOST
#define DOMAIN "(" LABEL "\\.)+[A-Za-z]{2,}"
#define ATOM "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@" DOMAIN

#define URI_CHARACTER(others) "([A-Za-z0-9._~!$&'()*+,;=" others "-]|%" HEX HEX ")"
#define PORT "(:([1-5]?\\d{1,4}|6[0-4]\\d{3}))?"
/* Containers' names often have underscores. */
#define URI_LABEL "\\w+(-\\w+)*"
#define URI_HOST "((" URI_LABEL "\\.)*(?=[A-Za-z])" URI_LABEL "|" IPV4 "|\\[" IPV6 "\\])"
#define AUTHORITY "//(" URI_CHARACTER(":") "+@)?" URI_HOST PORT
#define PATH "(/" URI_CHARACTER(":@/") "*)?"
#define QUERY_AND_FRAGMENT "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
/* Readers of URLs insist on a host after these schemes. */
#define SCHEME "[a-z][a-z0-9+.-]*:"
#define HOSTLESS "(?!(https?|ftp|wss?):)" SCHEME "(/|///)?" URI_CHARACTER(":@") "+" PATH
#define URI "(" SCHEME AUTHORITY PATH "|" HOSTLESS ")" QUERY_AND_FRAGMENT
#define RELATIVE_URI "(" AUTHORITY PATH "|(?!//)" URI_CHARACTER("@") "*" PATH ")" QUERY_AND_FRAGMENT

#define JSON_POINTER "(/([^~]|~[01])*)?"
#define BASE64(letter) "(" letter "{4})*(" letter "{2}==|" letter "{3}=)?"
/* What every dialect reads alike: characters, classes, counts, alternatives and one level of
 * groups. */
#define REGEX_CHARACTER "([^\\\\^$.*+?()\\[\\]{}|]|\\\\[dDwWsSnrt\\\\^$.*+?()\\[\\]{}|/])"
#define REGEX_CLASS "\\[\\^?([\\w .,:;/@+*#%=!?]|a-[fz]|A-[FZ]|[01]-9|\\\\[dws.\\\\-])+-?\\]"
#define REGEX_COUNT "([*+?]|\\{(\\d{1,3},?|[01],[1-9]\\d?|\\d,[1-9]\\d)\\})?"
#define REGEX_PIECE "(" REGEX_CHARACTER "|\\.|" REGEX_CLASS ")" REGEX_COUNT "|[|^$]"
#define REGEX "(" REGEX_PIECE "|\\((\\?:)?(" REGEX_PIECE ")*\\)" REGEX_COUNT ")*"
#define VARIABLES "\\w+\\*?(,\\w+\\*?)*"
#define URI_TEMPLATE "([\\w.~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?" VARIABLES "\\})*"

const char *format_pattern(const char *name) {
    static const struct {
        const char *name, *pattern;
    } FORMATS[] = {
        {"date", DATE},
        {"time", TIME},
        {"date-time", DATE "T" TIME},
        {"duration", DURATION},
        {"email", EMAIL},
        {"idn-email", EMAIL},
        {"hostname", HOSTNAME},
        {"idn-hostname", HOSTNAME},
        {"ipv4", IPV4},
        {"ipv6", IPV6},
        {"uri", URI},
        {"iri", URI},
        {"url", URI},
        {"uri-reference", URI "|" RELATIVE_URI},
        {"iri-reference", URI "|" RELATIVE_URI},
        {"uuid", UUID(HEX, HEX)},
        {"json-pointer", JSON_POINTER},
        {"relative-json-pointer", "(0|[1-9]\\d*)(#|" JSON_POINTER ")"},
        {"regex", REGEX},
        {"uri-template", URI_TEMPLATE},
        /* Pydantic's and OpenAPI's. */
        {"uuid1", UUID_OF("1")},
        {"uuid3", UUID_OF("3")},
        {"uuid4", UUID_OF("4")},
        {"uuid5", UUID_OF("5")},
        {"uuid6", UUID_OF("6")},
        {"uuid7", UUID_OF("7")},
        {"uuid8", UUID_OF("8")},
        {"ipvanyaddress", IPV4 "|" IPV6},
        {"byte", BASE64("[A-Za-z0-9+/]")},
        {"base64", BASE64("[A-Za-z0-9+/]")},
        {"base64url", BASE64("[A-Za-z0-9_-]")},
    };
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcmp(FORMATS[i].name, name) == 0) return FORMATS[i].pattern;
    return NULL;
}

char format_mark(const char *name) {
    static const struct {
        const char *name;
        char mark;
    } MARKS[] = {{"date", '-'},      {"time", ':'}, {"date-time", ':'}, {"email", '@'},
                 {"idn-email", '@'}, {"ipv4", '.'}, {"ipv6", ':'},      {"uri", ':'},
                 {"iri", ':'},       {"url", ':'},  {"uuid", '-'}};
    for (size_t i = 0; i < COUNT_OF(MARKS); i++)
        if (strcmp(MARKS[i].name, name) == 0) return MARKS[i].mark;
    return 0;
}

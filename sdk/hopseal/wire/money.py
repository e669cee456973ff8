"""Amounts: decimal strings on the wire and integer minor units in memory. Floats are rejected."""

import re

# ISO 4217 List One of 2026-01-01, by exponent. Codes without one, such as gold, are left out.
_CODES_BY_EXPONENT = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
    2: """AED AFN ALL AMD AOA ARS AUD AWG AZN BAM BBD BDT BMD BND BOB BOV BRL BSD BTN BWP BYN BZD CAD CDF CHE CHF CHW
        CNY COP COU CRC CUP CVE CZK DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GTQ GYD HKD HNL HTG HUF IDR
        ILS INR IRR JMD KES KGS KHR KPW KYD KZT LAK LBP LKR LRD LSL MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MXV
        MYR MZN NAD NGN NIO NOK NPR NZD PAB PEN PGK PHP PKR PLN QAR RON RSD RUB SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD
        SSP STN SVC SYP SZL THB TJS TMT TOP TRY TTD TWD TZS UAH USD USN UYU UZS VED VES WST XAD XCD XCG YER ZAR ZMW
        ZWG""",
    3: "BHD IQD JOD KWD LYD OMR TND",
    4: "CLF UYW",
}
EXPONENTS = {code: exponent for exponent, codes in _CODES_BY_EXPONENT.items() for code in codes.split()}

MAX_INTEGER_DIGITS = 14  # With the largest currency exponent, the minor units still fit a 64-bit column.
MAX_AMOUNT_LENGTH = 100
# The power of ten has a sign, as in str(Decimal), so that an ID such as "12e3" is not read as an amount.
AMOUNT_PATTERN = re.compile(rf"(0|[1-9][0-9]{{0,{MAX_INTEGER_DIGITS - 1}}})(?:\.([0-9]+))?(?:[Ee]([+-][0-9]+))?")


def parse_minor_units(amount: object, currency: object) -> int:
    """Return `amount` in minor units of `currency`. Raise ValueError if it is invalid or would need rounding."""
    if not isinstance(currency, str) or currency not in EXPONENTS:
        raise ValueError("currency must be a current ISO 4217 code in capitals, such as 'EUR'")
    if not isinstance(amount, str):
        raise ValueError(f"amount must be a decimal string such as '412.50', not {type(amount).__name__}")
    if len(amount) > MAX_AMOUNT_LENGTH:
        raise ValueError(f"amount must have at most {MAX_AMOUNT_LENGTH} characters")
    match = AMOUNT_PATTERN.fullmatch(amount)
    if not match:
        raise ValueError(
            "amount must be a positive decimal such as '412.50' or '1E+3', "
            f"with at most {MAX_INTEGER_DIGITS} digits before the point"
        )
    integer, fraction, power = match.groups(default="")
    digits = (integer + fraction).lstrip("0")
    if not digits:
        raise ValueError("amount must be more than zero")
    # The value is significand * 10**scale. Both bounds are checked on scale, so no huge power is ever computed.
    significand = digits.rstrip("0")
    exponent = EXPONENTS[currency]
    scale = int(power or 0) - len(fraction) + len(digits) - len(significand)
    if scale < -exponent:
        raise ValueError(f"amount has too many decimal places: {currency} has {exponent}, and amounts are not rounded")
    if len(significand) + scale > MAX_INTEGER_DIGITS:
        raise ValueError(f"amount is too large: it must be less than 1E+{MAX_INTEGER_DIGITS}")
    return int(significand + "0" * (scale + exponent))


def format_amount(minor_units: int, currency: str) -> str:
    exponent = EXPONENTS[currency]
    integer, fraction = divmod(minor_units, 10**exponent)
    return f"{integer}.{fraction:0{exponent}}" if exponent else str(integer)

"""Operations on fitted polynomials: calculus, inversion, approximation and Horner forms."""
